"""State that lies out of the way is checked and set back, or no later step is blamed for it."""

import importlib
import itertools
import threading
import weakref

import numpy as np
import pytest
import torch
from checks.steps.stepping import batches, scan

from errdiag._checks.steps.rollback import large_arrays
from errdiag._checks.steps.rollback.snapshot import Snapshot
from errdiag._values import objects
from errdiag._values.objects import leaves_of

LIBRARY = """
import numpy as np
weights = np.ones(4)
unreachable = {"weights": np.ones(4)}

def learn(weights, batch):
    loss = float(weights.sum())
    weights /= batch["y"]
    return loss

def step(batch):
    return learn(weights, batch)

def by_name(batch):
    return learn(globals()["unreach" + "able"]["weights"], batch)

def closure():
    own = np.ones(4)
    return lambda batch: learn(own, batch)

class Box:
    def __init__(self, inside=None, **more):
        self.inside = inside
        vars(self).update(more)

class Shared:
    weights = np.ones(4)
"""
_numbers = itertools.count()


@pytest.fixture
def library(tmp_path, monkeypatch):
    folder, name = tmp_path / "site-packages", f"library_{next(_numbers)}"
    folder.mkdir()
    (folder / f"{name}.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    module = importlib.import_module(name)
    monkeypatch.setitem(globals(), "installed", module)
    return module


installed = None


def behind_many_objects(library):
    trainer = library.Box(np.ones(4))
    for _ in range(1500):
        trainer = library.Box(trainer, options=library.Box(), lock=threading.Lock())

    def step(batch):
        box = trainer
        while isinstance(box, library.Box):
            box = box.inside
        return library.learn(box, batch)

    return step


def made_in_the_first_step(library):
    trainer = library.Box()

    def step(batch):
        if trainer.inside is None:
            trainer.inside = np.ones(4)
        return library.learn(trainer.inside, batch)

    return step


def in_a_class(library):
    class Model:
        weights = np.ones(4)

    def step(batch):
        Model.weights = Model.weights.copy()
        return library.learn(Model.weights, batch)

    return step


def in_a_set_and_behind_a_weak_reference(library):
    library.owner = library.Box(np.ones(4))
    references, dead = {library.Box(weakref.ref(library.owner))}, weakref.proxy(library.Box())
    next(iter(references)).dead, next(iter(references)).rate = dead, np.ones(1)
    return lambda batch: library.learn(next(iter(references)).inside().inside, batch)


def in_a_long_list(library):
    model = {"scale": np.ones(1), "table": [1.0] * 1000}

    def step(batch):
        loss = sum(model["table"])
        model["table"][7] = float(model["table"][7] / batch["y"].min())
        return loss

    return step


def in_a_long_list_of_tensors(library):
    table = [torch.tensor(1.0) for _ in range(300)]

    def step(batch):
        loss = sum(table)
        table[7] = table[7] / float(batch["y"].min())
        return loss

    return step


@pytest.mark.parametrize(
    "make",
    [
        behind_many_objects,
        made_in_the_first_step,
        in_a_class,
        in_a_set_and_behind_a_weak_reference,
        in_a_long_list,
        in_a_long_list_of_tensors,
        lambda library: lambda batch: installed.step(batch),
        lambda library: lambda batch: installed.learn(installed.Shared.weights, batch),
        lambda library: library.closure(),
    ],
)
def test_the_step_that_spoils_it_is_blamed_and_no_other(library, make):
    scanned = scan(make(library), None, batches(4, y=0))
    assert scanned.only_failure().rule == "non-finite"
    assert np.isfinite(scanned.losses).all()
    assert not any(outcome.poisoned for outcome in scanned.outcomes)
    assert scanned.caveats == []


def test_a_lazy_module_whose_first_step_fails():
    model = torch.nn.LazyLinear(1)
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        target = torch.as_tensor(batch["y"]).log()  # born
        loss = (model(torch.as_tensor(batch["x"]))[:, 0] - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    scanned = scan(step, None, batches(4, y=0)[1:])
    scanned.assert_born("forward", at=0)
    assert scanned.caveats == [] and scanned.warnings == {}


def test_a_nan_that_outlives_the_rollback_costs_the_worker_and_no_later_step(errdiag):
    errdiag.write("site-packages/library.py", LIBRARY)
    source = """
        import os, sys
        sys.path.append(os.path.abspath("site-packages"))
        import library, numpy as np
        dataset = [{"y": np.full(4, float(index != 2))} for index in range(6)]
        def train_step(batch):
            library.by_name(batch)
            return library.by_name({"y": 1.0})
    """
    errdiag.write("train.py", source)
    report = errdiag.report("scan", "train.py", exit=1)
    assert [finding["indices"] for finding in report["findings"]] == [[2]]
    assert report["checked"] == 6 and "could not set back" in " ".join(report["not_checked"])


def test_a_tensor_out_of_reach_gives_no_wrong_line():
    def training():
        weights = torch.ones(4)
        while True:
            y = yield weights.sum()
            weights.mul_(torch.from_numpy(y - 0.1).sqrt())

    next(coroutine := training())
    scanned = scan(lambda batch: coroutine.send(batch["y"]), None, batches(2, y=0))
    assert scanned.outcomes[1].poisoned and scanned.only_failure().rule == "non-finite"


@pytest.mark.parametrize("arrays", [np, torch])
def test_a_state_that_has_diverged_is_kept(arrays):
    def step(state, batch):
        return state * 1e10, arrays.exp(state).sum()  # born

    scanned = scan(step, lambda: arrays.ones(1), batches())
    assert list(scanned.failures) == [1, 2]
    assert not any(outcome.poisoned for outcome in scanned.outcomes)


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
@pytest.mark.parametrize("bad", [0, 2])
def test_a_large_array_that_the_step_trains(monkeypatch, ones, bad):
    monkeypatch.setattr(large_arrays, "LARGEST_COPIED", 100)
    table = ones(100)

    def step(index):
        table[index] /= 2.0 * (index != bad)
        return 1.0

    scanned = scan(step, None, range(4 if bad else 1))
    assert "table" in scanned.only_failure(bad).context["poisoned"]
    assert scanned.outcomes[bad].poisoned == (bad == 0)  # there was no copy yet
    assert not any(caveat.startswith("Changes to") for caveat in scanned.caveats)


def test_a_librarys_own_infinity_is_no_result_but_its_nan_is(library):
    trainer = library.Box(np.ones(1), best={"loss": 1.0})

    def step(value):
        trainer.best["loss"] = float(value)
        return 1.0

    scanned = scan(step, None, ["-inf", "nan", "1"])
    assert scanned.only_failure().context["poisoned"] == ["trainer.best.loss"]


def test_a_nan_among_plain_numbers_is_named():
    history = [1.0] * 1000

    def step(state, batch):
        history.append(float("nan"))
        return state, 1.0

    scanned = scan(step, lambda: np.ones(1), range(2))
    scanned.assert_healthy()
    assert [caveat.partition(":")[0] for caveat in scanned.caveats] == ["The NaN in history"]


def test_an_old_infinity_is_not_new_when_its_list_grows_long():
    def step(state, batch):
        return {**state, "best": [*state["best"], 1.0]}, 1.0

    scan(step, lambda: {"w": np.ones(1), "best": [np.inf] * 255}, range(3)).assert_healthy()


def test_a_very_long_list_of_arrays_is_named(monkeypatch):
    monkeypatch.setattr(objects, "_MOST_SCALARS", 10)
    log = [torch.tensor(1.0)] * 300
    assert "older entries of log" in scan(lambda batch: log[0], None, [0]).caveats[0]


def test_a_replay_draws_the_same_items_from_an_iterator():
    extra = iter([torch.tensor(value) for value in (1.0, 2.0, 0.0, 4.0, torch.nan, 5.0)])

    def step(state, batch):
        return state + 1, state / next(extra)  # born

    scanned = scan(step, lambda: torch.tensor(1.0), range(6))
    assert list(scanned.failures) == [2, 4]
    assert scanned.failures[2][0].locations[0].source.endswith("# born")
    assert scanned.failures[4][0].field == "next(extra)"
    assert scanned.losses == pytest.approx([1, 1, 3 / 4, 4 / 5])
    assert not any(outcome.poisoned for outcome in scanned.outcomes)


def test_a_writer_is_not_set_back_and_a_batch_keeps_its_native_objects(library):
    writer = library.Box(0, lock=threading.Lock())
    snapshot = Snapshot([writer, options := library.Box(0)])
    writer.inside = options.inside = 1
    assert snapshot.copy() == [writer, options]
    snapshot.restore({})
    assert (writer.inside, options.inside) == (1, 0)


def test_a_weight_is_named_by_its_plainest_path(library):
    model = torch.nn.Linear(1, 1, bias=False)
    trainer = library.Box(library.Box([model.weight]), model=model)
    assert [leaf.path for leaf in leaves_of(trainer, "trainer")] == ["trainer.model.weight"]
