"""Whole JAX jobs: their ranks, loaders, saves, trials and libraries."""

import importlib.util
import socket

import pytest
from checks.run.run_kit import PYTHON, line_of, place, root_of, script

pytest.importorskip("jax")

HEAD = """\
import os, sys, time
import jax, jax.numpy as jnp, numpy as np

def loss_of(params, x):
    return jnp.mean((x / x @ params["w"] + params["b"]) ** 2)

@jax.jit
def step(params, x):
    loss, grads = jax.value_and_grad(loss_of)(params, x)
    return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads), loss

params = {"w": np.ones(3, "f"), "b": np.ones((), "f")}
data = np.arange(1, 481, dtype="f").reshape(160, 3)
data[94, 0] = 0
"""


def run(errdiag, body, *flags, exit=1):
    return errdiag.report("run", *flags, "--", PYTHON, script(errdiag, body, HEAD), exit=exit)


def test_torchs_loader_with_batches_sent_ahead_and_saves_in_the_background(errdiag):
    pytest.importorskip("orbax.checkpoint")
    body = """
        import orbax.checkpoint as ocp
        from torch.utils.data import DataLoader

        saves, ahead = ocp.CheckpointManager(os.path.abspath("saves")), []
        for number, x in enumerate(DataLoader(data, 4, collate_fn=np.stack), -2):
            ahead.append(jax.device_put(x))
            if number >= 0:
                params, loss = step(params, ahead.pop(0))
            if number in (9, 19, 29):
                saves.save(number, args=ocp.args.StandardSave(params))
            if number in (12, 21, 37):
                saves.wait_until_finished()
    """
    report = run(errdiag, body)
    root = root_of(report)
    assert (root["indices"], root["sample_indices"], report["checked"]) == ([23], [94], 38)
    assert place(root) == ("train.py", line_of(errdiag, "x / x"))
    assert report["details"]["run"]["last_good_checkpoint"] == "saves/19"
    assert (report["details"]["run"]["checkpoints_checked"], report["not_checked"]) == (3, [])


def test_an_exception_in_a_step_has_its_samples_and_evaluation_is_no_stall(errdiag):
    pytest.importorskip("grain")
    body = """
        import grain

        evaluate = jax.jit(loss_of)
        for number, x in enumerate(grain.MapDataset.source(data).batch(4)):
            params, loss = step(params, x[:, :2] if number == 7 else x)
            for _ in range(30 * (number == 3)):
                evaluate(params, x), time.sleep(0.1)
    """
    [found] = run(errdiag, body, "--stall", "2")["findings"]
    assert (found["exception_type"], found["indices"]) == ("TypeError", [7])
    assert found["sample_indices"] == [28, 29, 30, 31]


@pytest.mark.parametrize("flags", [["--trace"], ["--trace-step", "23"]])
def test_a_trace_starts_once_has_no_limit_and_ends_the_job(errdiag, flags):
    body = """
        sys.modules["errdiag._checks.run.inside.for_jax.tape"].LARGEST_STATE = 0
        open("starts", "a").write("x")
        for _ in range(999):
            for x in data.reshape(40, 4, 3):
                params, loss = step(params, x)
        open("finished", "w")
    """
    root = root_of(run(errdiag, body, *flags))
    assert (root["indices"], root["sample_indices"]) == ([23], [94])
    assert place(root) == ("train.py", line_of(errdiag, "x / x"))
    assert (errdiag.folder / "starts").read_text() == "x"
    assert not (errdiag.folder / "finished").exists()


def test_the_guilty_one_of_two_processes_finds_the_line_alone(errdiag):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    body = f"""
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

        rank = int(sys.argv[1])
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize("{address}", 2, rank, coordinator_bind_address="{address}")
        mesh = Mesh(jax.devices(), "rows")
        spread = lambda x, *spec: jax.make_array_from_process_local_data(
            NamedSharding(mesh, P(*spec)), x
        )
        params = jax.tree.map(spread, params)
        for x in data.reshape(20, 2, 4, 3):
            params, loss = step(params, spread(x[rank], "rows"))
        print("finished", float(loss))
    """
    name = script(errdiag, body, HEAD)
    report = errdiag.report(
        "run", "--", "sh", "-c", f"{PYTHON} {name} 0 & {PYTHON} {name} 1 && wait $!", exit=1
    )
    [root] = report["findings"]
    assert (root["ranks"], root["indices"], root["sample_indices"]) == ([1], [11], [94])
    assert place(root) == ("train.py", line_of(errdiag, "x / x"))
    details = report["details"]["run"]
    assert (details["ranks"], details["exit_code"], report["checked"]) == (2, 0, 20)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_keras_fit(errdiag, backend):
    if not importlib.util.find_spec("keras"):
        pytest.skip("needs Keras")
    body = f"""
        os.environ["KERAS_BACKEND"] = "{backend}"
        import keras

        class Ratio(keras.Layer):
            def call(self, x):
                return (x + x) / x

        model = keras.Sequential([keras.Input((3,)), Ratio(), keras.layers.Dense(1, name="head")])
        model.compile("sgd", "mse")
        held_out = data[:8], data[:8, 0]
        model.fit(data, np.ones(160), 4, shuffle=False, verbose=0, validation_data=held_out)
    """
    report = run(errdiag, body)
    root = root_of(report)
    assert (root["indices"], report["checked"]) == ([23], 40)
    if backend == "jax":
        assert place(root) == ("train.py", line_of(errdiag, "(x + x) / x"))
        assert root["sample_indices"] == [94]
        assert any(name.endswith("head/kernel") for name in root["context"]["poisoned"])


def test_a_fault_late_in_a_quick_job_has_its_step_and_its_line(errdiag):
    body = """
        for number in range(1000):
            params, _ = step(params, data[88:96] if number == 777 else data[:8])
    """
    finding = root_of(run(errdiag, body))
    assert finding["indices"] == [777]
    assert place(finding) == ("train.py", line_of(errdiag, "x / x"))
