"""Scripts that catch an error of their loop. The bad batch is that of step 5."""

import contextlib
import gc
import itertools
import logging
import sys
import types
import warnings
import weakref

import torch
from loop_jobs import MODEL, Unreadable, X, fit, loss_of, run_each
from torch.utils.data import DataLoader

BATCHES = list(X.split(4))


def breaking(*numbers):
    calls = itertools.count()
    return lambda x: x[:, :3] if next(calls) in numbers else x


def fit_and_tell(tell, batches=None, at=5):
    try:
        fit(batches or DataLoader(X, 4), breaking(at))
    except Exception as error:
        tell(error)


def fit_and_skip(batches, before, then=lambda: None):
    optimizer = torch.optim.SGD(MODEL.parameters(), 0.01)
    for x in batches:
        try:
            loss_of(before(x)).backward()
        except RuntimeError:
            print("skipping a batch")
            continue
        optimizer.step()
        optimizer.zero_grad()
        try:
            then()
        except ValueError:
            print("no metric")


def evaluate():
    with torch.no_grad():
        for x in DataLoader(X[:8], 4):
            loss_of(x)


def printed():
    fit_and_tell(print)


def printed_with_no_loader():
    fit_and_tell(print, BATCHES)


def printed_in_the_first_step():
    fit_and_tell(print, at=0)


def warned():
    fit_and_tell(lambda error: warnings.warn(str(error), stacklevel=1))


def logged_to_a_file():
    logging.basicConfig(filename="job.log")
    fit_and_tell(logging.error)


def printed_through_a_tee():
    sys.stdout = types.SimpleNamespace(write=lambda text: sys.__stdout__.write(text))
    fit_and_tell(print)


def printed_before_an_evaluation():
    fit_and_tell(print)
    evaluate()


def printed_beside_the_loop_after_the_update():
    optimizer = torch.optim.SGD(MODEL.parameters(), 0.01)
    try:
        for step, x in enumerate(DataLoader(X, 4)):
            loss_of(x).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert step < 4
    except AssertionError:
        print("failed")


def printed_before_a_break():
    optimizer, before = torch.optim.SGD(MODEL.parameters(), 0.01), breaking(5)
    for x in DataLoader(X, 4):
        try:
            loss_of(before(x)).backward()
        except RuntimeError:
            print("failed")
            break
        optimizer.step()
        optimizer.zero_grad()
    evaluate()


def all_skipped():
    fit_and_skip(DataLoader(X, 4), breaking(*range(20)))


def the_rest_skipped():
    fit_and_skip(DataLoader(X, 4), breaking(*range(5, 20)))


def the_rest_skipped_with_no_loader():
    fit_and_skip(BATCHES, breaking(*range(5, 20)))


def two_skipped():
    fit_and_skip(DataLoader(X, 4), breaking(5, 19))


def two_skipped_with_no_loader():
    fit_and_skip(BATCHES, breaking(5, 19))


def unreadable_and_skipped():
    batches, optimizer = (
        iter(DataLoader(Unreadable(), 4)),
        torch.optim.SGD(MODEL.parameters(), 0.01),
    )
    for _ in range(10):
        try:
            x = next(batches)
        except ZeroDivisionError:
            print("unreadable")
            continue
        loss_of(x).backward()
        optimizer.step()
        optimizer.zero_grad()


def skipped_in_a_helper():
    optimizer, before = torch.optim.SGD(MODEL.parameters(), 0.01), breaking(5)

    def step(x):
        try:
            loss = loss_of(before(x))
            loss.backward()
            optimizer.step()
        except RuntimeError:
            print("skipping a batch")
        optimizer.zero_grad()

    for x in DataLoader(X, 4):
        step(x)


def fit_with_a_guard(before, epochs=1):
    def guarded(x):
        try:
            return loss_of(before(x))
        except RuntimeError:
            print("skipping a batch")

    optimizer, loader = torch.optim.SGD(MODEL.parameters(), 0.01), DataLoader(X, 4)
    for _ in range(epochs):
        for x in loader:
            if (loss := guarded(x)) is not None:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()


def skipped_by_a_guard():
    fit_with_a_guard(breaking(5))


def all_skipped_by_a_guard():
    fit_with_a_guard(breaking(*range(40)), epochs=2)


def skipped_by_its_own_check():
    optimizer = torch.optim.SGD(MODEL.parameters(), 0.01)
    for step, x in enumerate(DataLoader(X, 4)):
        try:
            assert step != 5
        except AssertionError:
            print("skipping a batch")
            continue
        loss_of(x).backward()
        optimizer.step()
        optimizer.zero_grad()


def healthy_fallback_in_the_loop():
    optimizer = torch.optim.SGD(MODEL.parameters(), 0.01)
    for number, x in enumerate(DataLoader(X, 4), 1):
        try:
            x = x.view(5, -1)
        except RuntimeError:
            print("kept as it is")
        loss_of(x).backward()
        if not number % 8:
            optimizer.step()
            optimizer.zero_grad()


def healthy_fallback_in_the_model():
    def before(x):
        try:
            return torch.nn.Linear(5, 4)(x)
        except RuntimeError:
            print("no fast path")
            return x

    fit(DataLoader(X, 4), before)


def skipped_for_its_memory():
    optimizer, before = torch.optim.SGD(MODEL.parameters(), 0.01), breaking(5)
    alive = weakref.WeakSet()

    def forward(x):
        activation = before(x).clone()
        alive.add(activation)
        return loss_of(activation)

    gc.disable()
    for x in DataLoader(X, 4):
        try:
            forward(x).backward()
        except RuntimeError as error:
            print(error)
        assert not alive
        optimizer.step()
        optimizer.zero_grad()


def the_rest_skipped_in_silence():
    optimizer, before = torch.optim.SGD(MODEL.parameters(), 0.01), breaking(*range(5, 40))
    loader = DataLoader(X, 4)
    for x in itertools.chain(loader, loader):
        with contextlib.suppress(RuntimeError):
            loss_of(before(x)).backward()
            optimizer.step()
            optimizer.zero_grad()


def healthy_evaluation_on_the_training_data():
    fit(loader := DataLoader(X, 4))
    with torch.no_grad():
        assert len([loss_of(x) for x in loader]) == 20


def healthy_export_that_fails():
    optimizer = torch.optim.SGD(MODEL.parameters(), 0.01)
    for x in BATCHES:
        loss_of(x).backward()
        optimizer.step()
        optimizer.zero_grad()
    try:
        torch.jit.trace(MODEL, torch.ones(3))
    except RuntimeError:
        print("not exported")


def one_of_a_sweep():
    fit_and_tell(print)
    fit(DataLoader(X, 4))


def healthy_probe():
    x = next(iter(DataLoader(X, 4)))
    try:
        MODEL(x[:, :3])
    except RuntimeError as error:
        print("no summary", error)
    fit(DataLoader(X, 4))


def healthy_metric_that_is_undefined():
    fit_and_skip(BATCHES, lambda x: x, lambda: int("undefined"))


def healthy_end_of_an_epoch():
    batches, optimizer = iter(DataLoader(X, 4)), torch.optim.SGD(MODEL.parameters(), 0.01)
    try:
        while True:
            loss_of(next(batches)).backward()
            optimizer.step()
            optimizer.zero_grad()
    except StopIteration:
        print("done")


def healthy_ways_to_stop():
    class ConvergedError(RuntimeError):
        pass

    for kind in (KeyboardInterrupt, TimeoutError, ConvergedError):

        def stop(x, kind=kind):
            if torch.equal(x, X[20:24]):
                raise kind
            return x

        try:
            fit(DataLoader(X, 4), stop)
        except kind:
            print("stopped")


def healthy_fallback_in_a_helper():
    def before(x):
        try:
            return x.view(5, -1)
        except RuntimeError:
            print("kept as it is")
            return x

    fit(DataLoader(X, 4), before)
    with contextlib.suppress(OSError), open("/no/plot.png"):
        pass


if __name__ == "__main__":
    run_each(globals())
