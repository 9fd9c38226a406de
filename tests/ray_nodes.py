"""A real Ray cluster on loopback, in a process of its own that takes orders on standard input."""

import os
import subprocess
import sys


class RayCluster:
    """A head node and one more, with one CPU each."""

    def __init__(self):
        try:
            self.address = self._start()
        except (RuntimeError, BrokenPipeError):  # now and then, Ray itself fails to start
            self.stop()
            self.address = self._start()

    def add_node(self):
        self._order("add")

    def kill_node(self):
        """SIGKILL the processes of the node that was added last."""
        self._order("kill")

    def stop(self):
        self._process.communicate(timeout=120)

    def _start(self):
        self._process = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        return self._order("add")

    def _order(self, word):
        print(word, file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("done "):
                return line.split()[1]
        raise RuntimeError("the Ray cluster has exited")


def serve():
    import tempfile

    from errdiag._processes.ray_connection import private_cluster

    with private_cluster(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        from ray.cluster_utils import Cluster

        os.environ["RAY_TMPDIR"] = folder  # also for the file by which `auto` finds a cluster
        node = {"num_cpus": 1, "resources": {"TPU": 0}, "node_ip_address": "127.0.0.1"}
        cluster, added = Cluster(), []
        try:
            cluster.add_node(**node, include_dashboard=False)
            for order in sys.stdin:
                if order.strip() == "add":
                    added.append(cluster.add_node(**node))
                else:
                    cluster.remove_node(added.pop(), allow_graceful=False)
                print("done", cluster.address, flush=True)
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    serve()
