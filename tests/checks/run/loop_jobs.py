"""Less usual PyTorch loops. Each runs in a fork, and leaves what errdiag recorded in a file.

A bad sample is number 21, which is in step 5.
"""

import contextlib
import gc
import itertools
import json
import os
import queue
import sys
import threading
import weakref

import torch
import torch._dynamo  # every optimizer imports it, so the forks share it
from torch import nn
from torch.utils.data import DataLoader

from errdiag._checks.run.records import caught_topic

torch.set_num_threads(1)
torch.manual_seed(0)
X = torch.randn(80, 4)
MODEL = nn.Linear(4, 1)


class Unreadable:
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] * (1 // (index != 21))


def spoiled():
    X[21] = torch.nan
    return DataLoader(X, 4)


def loss_of(x):
    return (MODEL(x) - 1).square().mean()


def fit(batches, before=lambda x: x, backward=torch.Tensor.backward, steps=True):
    optimizer = torch.optim.SGD(MODEL.parameters(), 0.01)
    for x in batches:
        backward(loss_of(before(x)))
        if steps:
            optimizer.step()
            optimizer.zero_grad()


def by_hand(rate=0.01, every=1, clears=True):
    for number, x in enumerate(DataLoader(X, 4), 1):
        loss_of(x).backward()
        for weight in () if number % every else MODEL.parameters():
            weight.data -= rate * weight.grad
            if clears:
                weight.grad.zero_()


def assign_gradients(loss):
    MODEL.weight.grad, MODEL.bias.grad = torch.autograd.grad(loss, [MODEL.weight, MODEL.bias])


def grad_and_an_optimizer():
    fit(spoiled(), backward=assign_gradients)


def functional_loss(weights, x):
    return (torch.func.functional_call(MODEL, weights, x) - 1).square().mean()


def functionally(batches, gradients_of=torch.func.grad(functional_loss)):  # noqa: B008
    weights = {name: weight.detach() for name, weight in MODEL.named_parameters()}
    for x in batches:
        gradients = gradients_of(weights, x)
        weights = {name: weights[name] - 0.01 * gradients[name] for name in weights}


def func_grad():
    functionally(spoiled())


def healthy_func_grad():
    functionally(DataLoader(X, 4))


def func_grad_of_each_sample():
    each = torch.func.vmap(torch.func.grad(functional_loss), (None, 0))
    functionally(spoiled(), lambda *given: {k: v.mean(0) for k, v in each(*given).items()})


def healthy_slope_in_the_loss():
    slope = torch.func.vmap(torch.func.grad(lambda x: MODEL(x).tanh().sum()))
    fit(DataLoader(X, 4), before=lambda x: x + slope(x))


def one_loss_for_each_sample():
    optimizer = torch.optim.SGD(MODEL.parameters(), 0.01)
    for x in spoiled():
        MODEL(x).square().flatten().backward(torch.full((4,), 0.25))
        optimizer.step()
        optimizer.zero_grad()


def grad_alone():
    for x in spoiled():
        MODEL.weight.data -= 0.01 * torch.autograd.grad(loss_of(x), MODEL.weight)[0]


def attacked():
    def attack(x):
        return x + 0.01 * torch.autograd.grad(loss_of(x.requires_grad_()), x)[0]

    fit(spoiled(), before=attack)


def evaluating_first():
    @torch.no_grad()
    def evaluate(x):
        for other in DataLoader(torch.ones(16, 4), 8):
            MODEL(other)
        return x

    fit(spoiled(), before=evaluate)


def zipped():
    fit(zip(spoiled(), DataLoader(X + 1, 4, sampler=range(32, 80)), strict=False), sum)


def read_by_a_thread():
    def fill():
        for x in spoiled():
            waiting.put(x)
        is_read.set()

    def batches():
        for number in range(20):
            yield waiting.get()
            has_begun.set() if number == 0 else is_read.wait()

    class Held(queue.Queue):
        def put(self, item):
            super().put(item)
            has_begun.wait()  # so the first use shows no lag

    waiting, has_begun, is_read = Held(), threading.Event(), threading.Event()
    threading.Thread(target=fill).start()
    fit(batches())


def cycled():
    divisors = iter([1] * 25 + [0] * 5)
    fit(itertools.islice(itertools.cycle(DataLoader(X, 4)), 30), lambda x: x / next(divisors))


def caught_in_silence():
    with contextlib.suppress(ZeroDivisionError):
        fit(DataLoader(Unreadable(), 4))


def caught_with_tuples():
    batches = [tuple(range(at, at + 4)) for at in range(0, 80, 4)]
    with contextlib.suppress(ZeroDivisionError):
        fit(DataLoader(Unreadable(), batch_sampler=batches))


def caught_before_an_exit():
    widths = iter([4] * 5 + [3])
    try:
        fit(DataLoader(X, 4), lambda x: x[:, : next(widths)])
    except RuntimeError:
        sys.exit(0)


def never_cleared():
    by_hand(clears=False)


def never_applied():
    by_hand(rate=0)


def never_stepped():
    fit(DataLoader(X, 4), steps=False)


def no_backward():
    fit(DataLoader(X, 4), backward=lambda loss: None)


def healthy_accumulation_by_hand():
    by_hand(every=12)


def healthy_input_that_is_trained():
    x = X[:4].clone().requires_grad_()
    for _ in range(20):
        loss_of(x).backward()
        x.data -= x.grad
        x.grad = None


def healthy_batch_that_is_copied_and_dropped():
    """As one that is moved to a device, which errdiag must not keep past its backward pass."""
    optimizer, alive = torch.optim.SGD(MODEL.parameters(), 0.01), weakref.WeakSet()
    for x in DataLoader(X, 4):
        alive.add(x)
        x = x.clone()
        loss_of(x).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert not alive


def healthy_early_stop():
    class StopError(RuntimeError):
        pass

    def stop(x):
        if torch.equal(x, X[20:24]):
            raise StopError
        return x

    try:
        fit(DataLoader(X, 4), stop)
    except StopError:
        sys.exit(0)


def healthy_skip_of_a_batch():
    def batches(loader):
        for _ in range(len(loader)):
            with contextlib.suppress(ZeroDivisionError):
                yield next(loader)

    fit(batches(iter(DataLoader(Unreadable(), 4))))


def run_each(jobs):
    [deaths] = [x for x in gc.get_objects() if type(x).__name__ == "Deaths"]
    gc.freeze()
    for name in sys.argv[1:]:
        if not os.fork():
            with contextlib.suppress(SystemExit):
                jobs[name]()
            deaths._say_goodbye()
            record = deaths._recorder.record
            if record.death:  # as the report has it
                record.faults.pop(caught_topic(record.death.failure), None)
            faults = filter(None, [record.death, *record.faults.values()])
            found = [
                (f.failure.context.get("outcome", f.failure.rule), f.step, list(f.samples))
                for f in faults
            ]
            with open(f"{name}.json", "w") as file:
                json.dump([found, record.not_checked], file)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    run_each(globals())
