"""No secret reaches a screen or a file, whichever way it came in."""

import shlex

from scan_kit import map_source

from errdiag._render import FORMATS

SECRETS = ["env-s3cret-0123", "arg-s3cret-4567", "url-s3cret-89ab", "sig-s3cret-cdef"]
EVERY_FORMAT = [f"--report={name}=out.{name}" for name in FORMATS]
LEAKY = """
import os, sys, warnings
os.environ["LATE_API_KEY"] = "dotenv-s3cret-77"

class Data:
    def __init__(self, token, max_tokens): self.said = f"{token} max_tokens={max_tokens}"
    def __len__(self): return 6
    def __getitem__(self, index):
        url = os.environ["SOURCE"]
        said = f"{url} {os.environ['HF_TOKEN']} {os.environ['LATE_API_KEY']} {self.said}"
        if index == 1: raise OSError(said) from KeyError(said)
        if index == 2: print(said, flush=True); os.abort()
        if index == 3: warnings.warn(said)
        return index
"""
ENVIRONMENT = {
    "HF_TOKEN": SECRETS[0],
    "SOURCE": f"https://me:{SECRETS[2]}@example.com/a.tar?sig={SECRETS[3]}",
    "TOKENIZERS_PARALLELISM": "false",
}
ARGUMENTS = ["data.py:Data", "--arg", f"token={SECRETS[1]}", "--arg", "max_tokens=512"]


def everything(process, folder):
    return process.stdout + process.stderr + "".join(f.read_text() for f in folder.glob("out.*"))


def test_a_scan_shows_and_stores_no_secret(errdiag):
    errdiag.write("data.py", LEAKY)
    errdiag.write("errdiag.yaml", "error_handling: {log_full_exception: true}")
    flags = [*EVERY_FORMAT, "--resume=out.resume", "--shard=1/1"]
    process = errdiag("scan", *ARGUMENTS, *flags, env=ENVIRONMENT)
    assert process.returncode == 1
    assert "s3cret" not in everything(process, errdiag.folder)
    findings = errdiag.report("merge", "out.json", exit=1)["findings"]
    [raised] = [finding for finding in findings if finding["rule"] == "exception"]
    assert "example.com/a.tar" in raised["message"]
    assert "max_tokens=512" in raised["message"]
    assert {"token=<redacted>", "max_tokens=512"} <= set(shlex.split(raised["reproduce"]))


def test_nor_does_a_target_that_fails_to_load(errdiag):
    errdiag.write("data.py", "import os\nraise OSError(os.getenv('SOURCE'), os.getenv('HF_TOKEN'))")
    process = errdiag("scan", "data.py", *EVERY_FORMAT, env=ENVIRONMENT)
    assert (process.returncode, "example.com" in process.stderr) == (2, True)
    assert "s3cret" not in everything(process, errdiag.folder)


def test_nor_the_evidence_of_a_log_from_another_machine(errdiag):
    errdiag.write(
        "job.log",
        f"""
        Traceback (most recent call last):
          File "train.py", line 3, in <module>
            login(token="{SECRETS[0]}")
        OSError: cannot fetch {ENVIRONMENT["SOURCE"]} with WANDB_API_KEY={SECRETS[1]}
        """,
    )
    process = errdiag("logs", "job.log", *EVERY_FORMAT)
    assert (process.returncode, "cannot fetch" in process.stdout) == (1, True)
    assert "s3cret" not in everything(process, errdiag.folder)


def test_a_renewed_secret_keeps_the_baseline(errdiag):
    errdiag.write("data.py", map_source("assert index != 3, os.environ['HF_TOKEN']"))
    errdiag.report("scan", "data.py", "--report=json=old.json", env=ENVIRONMENT, exit=1)
    errdiag.report("scan", "data.py", "--baseline=old.json", env={"HF_TOKEN": "x" * 20}, exit=0)
