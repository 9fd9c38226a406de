"""Scripts that test their loss or their gradients, and do not use a bad one."""

import logging

import torch
from loop_jobs import MODEL, X, fit, loss_of, run_each, spoiled
from torch.utils.data import DataLoader

BATCHES = list(X.split(4))


def fit_and_refuse(batches, say=print, leaves=False):
    optimizer = torch.optim.SGD(MODEL.parameters(), 0.01)
    for x in batches:
        loss = loss_of(x)
        if not torch.isfinite(loss):
            say("the loss is NaN")
            if leaves:
                break
            continue
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def refused_and_left():
    fit_and_refuse(spoiled(), leaves=True)


def refused_and_left_in_silence():
    fit_and_refuse(spoiled(), say=len, leaves=True)


def refused_and_left_with_no_loader():
    spoiled()
    fit_and_refuse(BATCHES, say=logging.warning, leaves=True)


def refused_and_left_in_red():
    spoiled()
    fit_and_refuse(BATCHES, say=lambda _: print("\x1b[31mNaN\x1b[0m"), leaves=True)


def refused_and_skipped():
    fit_and_refuse(spoiled())


def refused_and_skipped_in_silence():
    fit_and_refuse(spoiled(), say=len)


def the_rest_refused():
    X[21:] = torch.nan
    fit_and_refuse(DataLoader(X, 4), say=len)


def fit_and_test_gradients(bad, leaves=False, clears=False):
    optimizer = torch.optim.SGD(MODEL.parameters(), 0.01)
    for step, x in enumerate(DataLoader(X.repeat(4, 1), 4)):
        optimizer.zero_grad()
        loss = loss_of(x)
        (loss + ((loss * 0).sqrt() if step in bad else 0)).backward()
        if torch.nn.utils.clip_grad_norm_(MODEL.parameters(), 1).isfinite():
            optimizer.step()
        elif leaves:
            break
        elif clears:
            optimizer.zero_grad()


def gradient_refused_and_left():
    fit_and_test_gradients([5], leaves=True)


def accumulated_gradient_refused_and_left():
    optimizer = torch.optim.SGD(MODEL.parameters(), 0.01)
    for number, x in enumerate(DataLoader(X, 2)):
        loss = loss_of(x)
        (loss + ((loss * 0).sqrt() if number == 10 else 0)).backward()
        if number % 2:
            if not MODEL.weight.grad.isfinite().all():
                break
            optimizer.step()
            optimizer.zero_grad()


def the_last_gradients_refused():
    fit_and_test_gradients(range(70, 80))


def gradients_refused_and_cleared():
    fit_and_test_gradients(range(5, 80), clears=True)


def healthy_gradients_that_overflow_now_and_then():
    fit_and_test_gradients([0, 1, 30, 79])


def healthy_saliency_after_training():
    fit(DataLoader(X, 4))
    for x in X:
        loss_of(x.clone().requires_grad_()).backward()


def healthy_accumulation_that_grows():
    optimizer = torch.optim.SGD(MODEL.parameters(), 0.01)
    for number, x in enumerate(DataLoader(X), 1):
        loss_of(x).backward()
        if number < 10 or number == 75:
            optimizer.step()
            optimizer.zero_grad()


def healthy_talk_of_infinity():
    optimizer, best_loss = torch.optim.SGD(MODEL.parameters(), 0.01), torch.tensor(torch.inf)
    for step, x in enumerate(DataLoader(X, 4)):
        loss = loss_of(x)
        print(f"best: {best_loss}")
        if step % 2:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert best_loss > loss


if __name__ == "__main__":
    run_each(globals())
