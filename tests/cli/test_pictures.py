"""Each command gathers what its picture needs, and its page shows that."""

import json

import pytest
from checks.checkpoint import kit
from checks.run.run_kit import BARE, PYTHON, script
from command import ROOT
from pages import bars, figure, legend, page_of, tiles, words

DATASET = """
    class Clips:
        def __len__(self):
            return 20_000

        def __getitem__(self, index):
            if index >= 8000:
                raise OSError("the shard is lost")
            return 1 // (index - 100)

    dataset = Clips()
"""


def test_a_lost_shard_is_a_block_also_beyond_the_indices_that_are_listed(errdiag):
    errdiag.write("dataset.py", DATASET)
    flags = ["--limit=19000", "--retries=0", "--workers=1", "--report=html=page.html"]
    report = errdiag.report("scan", "dataset.py", *flags, exit=1)
    lanes = bars(figure(page_of(report), "Where the failures lie"))
    assert lanes["OSError"] == [(left / 2, 0.5, 100) for left in range(80, 190)]
    assert lanes["ZeroDivisionError"] == [(0.5, 0.5, 36)]
    assert lanes["Checked"][-1][0] == 94.5
    shown = errdiag("show", "-", "--format=html", input=json.dumps(report)).stdout
    assert shown == (errdiag.folder / "page.html").read_text()


def test_the_steps_and_the_shards_of_a_checkpoint(errdiag):
    names = {f"w{n}": f"model-0000{n}-of-00004.safetensors" for n in range(1, 5)}
    for step in (9, 10):
        folder = errdiag.folder / f"run/step_{step}"
        for tensor, name in names.items():
            kit.save_safetensors(folder / name, {tensor: kit.weights(64)})
        index = {"metadata": {}, "weight_map": names}
        kit.write_json(folder / "model.safetensors.index.json", index)
    (folder / names["w2"]).unlink()
    kit.cut(folder / names["w4"])
    page = page_of(errdiag.report("check-ckpt", "run", exit=1))
    assert list(tiles(figure(page, "The steps of run")).items()) == [
        ("step_9", "newest good"),
        ("step_10", "damaged, a resume picks it"),
    ]
    shards = tiles(figure(page, "The shards of run/step_10"))
    assert list(shards.values()) == ["good", "missing", "good", "damaged"]
    assert words(page.select_one(".command")) == "errdiag check-ckpt run --latest-good"


@pytest.mark.parametrize(
    ("log", "states"),
    [
        ("silent-rank.log", ["waited", "waited", "went silent", "waited"]),
        ("killed-rank.log", ["waited", "failed first", "waited"]),
    ],
)
def test_the_ranks_of_a_log(errdiag, log, states):
    page = page_of(errdiag.report("logs", ROOT / "sample_logs" / log, exit=1))
    assert list(tiles(figure(page, "The ranks")).values()) == states


def test_the_curves_of_a_job_outlive_its_kill_and_stay_out_of_its_records(errdiag):
    body = """
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 500, 0.5)
        for step in range(1000):
            optimizer.zero_grad()
            loss = model(torch.ones(4)).sum() * 0 + step
            loss.backward()
            optimizer.step()
            schedule.step()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    report = errdiag.report("run", "--dir=records", "--", PYTHON, script(errdiag, body), exit=1)
    curves = report["details"]["curves"]
    loss = curves["loss"]
    assert loss["steps"][:225] == list(range(0, 900, 4))
    assert (loss["low"][100], loss["mean"][100], loss["high"][100]) == (400, 401.5, 403)
    assert curves["learning_rate"]["mean"][:225] == [0.1] * 125 + [0.05] * 100
    assert min(curves["host_memory"]["low"]) > 1e7
    [record] = (errdiag.folder / "records").glob("*.json")
    assert "401.5" not in record.read_text()
    assert bars(figure(page_of(report), "Over the steps"))["crash"][0][0] == 99.9
    table = errdiag("show", "-", input=json.dumps(report)).stdout
    assert "at step 1,000" in table and "indices" not in table and "%" not in table


def test_the_ranks_of_a_job_that_hangs(errdiag):
    body = """
        step()
        if os.environ["RANK"] == "1":
            time.sleep(600)
        step()
        time.sleep(601)
    """
    name = script(errdiag, body, head=BARE)
    ranks = f"for r in 0 1 2; do RANK=$r LOCAL_RANK=$r WORLD_SIZE=3 {PYTHON} {name} & done; wait"
    report = errdiag.report("run", "--timeout=4", "--", "sh", "-c", ranks, exit=1)
    assert legend(figure(page_of(report), "The ranks")) == {
        "went silent": "rank 1, after 1 step: hang at train.py:6",
        "waited": "ranks 0, 2, after 2 steps",
    }


def test_the_curves_of_a_scan_of_steps(errdiag):
    text = """
        dataset = [3.0, 2.0, float("inf"), 1.0]

        def train_step(batch):
            return {"loss": batch, "learning_rate": 0.5 / batch}
    """
    errdiag.write("steps.py", text)
    plot = figure(page_of(errdiag.report("scan", "steps.py", exit=1)), "Over the steps")
    loss, rate, memory = (chart["aria-label"] for chart in plot.select(".chart"))
    assert (loss, rate) == ("Loss: first 3, last 1", "Learning rate: first 0.167, last 0.5")
    assert "MiB" in memory and list(bars(plot).values()) == [[(50, 25, 100)]]


def test_the_learning_rate_of_an_optax_schedule(errdiag):
    text = """
        import optax  # first, so that JAX is imported from inside it
        import jax, jax.numpy as jnp

        def schedule(count):
            print("traced")
            return 0.5 / 2**count

        optax.sgd(9.0)  # one that is not kept
        optimizer = optax.adam(schedule)

        @jax.jit
        def step(w, state):
            updates, state = optimizer.update(jax.grad(lambda w: ((w - 1) ** 2).sum())(w), state)
            return w + updates, state

        w = jnp.zeros(4)
        state = optimizer.init(w)
        for _ in range(4):
            w, state = step(w, state)
    """
    errdiag.write("train.py", text)
    result = errdiag("run", "--report", "json=run.json", "--", PYTHON, "train.py")
    rates = json.loads((errdiag.folder / "run.json").read_text())["details"]["curves"]
    steps, means = rates["learning_rate"]["steps"], rates["learning_rate"]["mean"]
    assert len(steps) > 2 and means == [0.5 / 2**step for step in steps]
    assert result.stdout.count("traced") == 1


def test_the_learning_rate_of_a_jax_job(errdiag):
    text = """
        import jax, jax.numpy as jnp

        @jax.jit
        def step(state, x):
            loss, slope = jax.value_and_grad(lambda w: ((x @ w - 1) ** 2).mean())(state["w"])
            return {"w": state["w"] - state["lr"] * slope, "lr": state["lr"] / 2}, loss

        state = {"w": jnp.zeros(4), "lr": jnp.float32(0.125)}
        for _ in range(4):
            state, loss = step(state, jnp.ones((2, 4)))
    """
    errdiag.write("train.py", text)
    curves = errdiag.report("run", "--", PYTHON, "train.py", exit=0)["details"]["curves"]
    assert curves["learning_rate"]["mean"][:2] == [0.0625, 0.03125]
    assert curves["loss"]["steps"] == [0, 1, 2, 3] and curves["loss"]["mean"][0] == 1
