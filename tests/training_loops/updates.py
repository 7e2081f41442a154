"""Loops with several optimizers, schedules and averages."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import lorakit as lk
from training_loops.parts import (
    adam,
    adapted,
    all_reduce_gradients,
    batches,
    bug_is,
    network,
    right,
    step,
    train,
)


@bug_is("ema_updates", "EMA updates", "6 times in 3 optimizer steps")
def ema_per_micro_batch(bug):
    model = lk.parallelize(adapted(), lk.Layout(replicate=lk.world_size()))
    optimizer, ema = adam(model), lk.EMA(model, 0.9)
    for x, y in batches():
        for inputs, targets in zip(x.chunk(2), y.chunk(2), strict=True):
            (mse_loss(model(inputs), targets) / 2).backward()
            if bug:
                ema.update()
        lk.sync_gradients(model)
        optimizer.step()
        optimizer.zero_grad()
        if not bug:
            ema.update()


@bug_is("weight", "0.lora_A", "lr is 0.002 on a rank and 0.001")
def rate_scaled_by_the_ranks(bug):
    model = DistributedDataParallel(adapted())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3 * (lk.world_size() if bug else 1))
    for x, y in batches():
        mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


@bug_is("weight", "0.weight", "the optimizer's lr", step=2)
def schedule_stepped_once_for_each_rank(bug):
    model = DistributedDataParallel(network())
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    for x, y in batches():
        step(mse_loss(model(x), y), optimizer)
        for _ in range(lk.world_size() if bug else 1):
            schedule.step()


def with_averages(make, update, layout="replicate"):
    model = lk.parallelize(network(), lk.Layout(**{layout: lk.world_size()}))
    optimizer, averages = adam(model), make(model)
    for number, (x, y) in enumerate(batches(4)):
        step(mse_loss(model(x), y), optimizer)
        for average in averages:
            update(average, model, number)


@bug_is("ema", "0.weight (EMA 2)", "their average doesn't")
def second_average_with_another_decay(bug):
    decays = 0.9, 0.8 ** (lk.world_size() if bug else 1)
    with_averages(lambda model: [lk.EMA(model, decay) for decay in decays], lambda ema, *_: ema.update())


@bug_is("ema", "0.weight", "their average doesn't", step=2)
def torchs_average_with_another_decay(bug):
    blend = get_ema_multi_avg_fn(0.8 ** (lk.world_size() if bug else 1))
    with_averages(
        lambda model: [AveragedModel(model, multi_avg_fn=blend)],
        lambda average, model, _: average.update_parameters(model),
    )


@bug_is("ema", "0.weight", "Only some ranks")
def sharded_average_updated_on_rank_zero(bug):
    with_averages(
        lambda model: [lk.EMA(model, 0.9)], lambda ema, *_: (bug and lk.rank()) or ema.update(), "shard"
    )


@bug_is("ema_updates", "EMA updates", "but 4 times in one process")
def average_updated_less_often_on_more_ranks(bug):
    every = lk.world_size() if bug else 1
    with_averages(lambda model: [lk.EMA(model, 0.9)], lambda ema, _, number: number % every or ema.update())


@right
def average_updated_every_other_step():
    with_averages(lambda model: [lk.EMA(model, 0.9)], lambda ema, _, number: number % 2 or ema.update())


@right
def whole_average_kept_on_rank_zero():
    with_averages(lambda model: [] if lk.rank() else [lk.EMA(model, 0.9)], lambda ema, *_: ema.update())


@bug_is("gradient", "0.weight (model 2)", "The ranks disagree")
def gan_with_an_unsynced_critic(bug):
    generator = DistributedDataParallel(network())
    critic = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    ema, optimizers = lk.EMA(generator, 0.9), (adam(generator), adam(critic))
    generator(torch.zeros(1, 6)).sum().backward()
    for number, (x, y) in enumerate(batches(6)):
        with torch.no_grad():
            fake = generator(x)
        critic.zero_grad()
        (critic(fake).mean() - critic(y).mean()).backward()
        if not bug:
            all_reduce_gradients(critic, lk.world_size())
        optimizers[1].step()
        if number % 3 == 2:
            generator.zero_grad()
            step(-critic(generator(x)).mean(), optimizers[0])
            ema.update()


@bug_is("gradient", "2.weight", "too large by a factor of 2", step=2)
def second_optimizers_sum_behind_clipping(bug):
    model = network()
    optimizers = adam(model[0]), adam(model[2])
    for x, y in batches():
        mse_loss(model(x), y).backward()
        all_reduce_gradients(model[0], lk.world_size())
        all_reduce_gradients(model[2], 1 if bug else lk.world_size())
        for layer in (model[0], model[2]):
            nn.utils.clip_grad_norm_(layer.parameters(), 1e-3)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()


@bug_is("gradient", "0.weight (model 2)", "The ranks disagree", step=22)
def second_phase_after_the_compared_steps(bug):
    train(DistributedDataParallel(network()), batches(21))
    train(network() if bug else DistributedDataParallel(network()), batches(2))


@right
def optimizers_that_step_at_different_rates():
    model = DistributedDataParallel(network())
    fast, slow, ema = adam(model.module[0]), adam(model.module[2]), lk.EMA(model, 0.9)
    for number, (x, y) in enumerate(batches(6)):
        step(mse_loss(model(x), y), fast, *([slow] if number % 3 == 2 else []))
        ema.update()


@bug_is("weight", "0.weight", "The ranks disagree")
def optimizer_divided_by_hand_with_no_broadcast(bug):
    model = DistributedDataParallel(network())
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters[lk.rank() :: lk.world_size()], lr=0.01)
    for x, y in batches():
        step(mse_loss(model(x), y), optimizer)
        model.zero_grad()
        for number, parameter in enumerate([] if bug else parameters):
            dist.broadcast(parameter.data, number % lk.world_size())


@bug_is("gradient", "0.weight", "The ranks disagree")
def closure_with_no_sync(bug):
    model = network() if bug else DistributedDataParallel(network())
    optimizer = adam(model)
    for x, y in batches():
        optimizer.step(lambda x=x, y=y: mse_loss(model(x), y).backward())
        optimizer.zero_grad()


@right
def torchs_loss_scaler_and_autocast():
    model, scaler = DistributedDataParallel(network()), torch.amp.GradScaler("cpu", init_scale=256)
    optimizer = adam(model)
    for x, y in batches():
        with torch.autocast("cpu", torch.float16):
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@right
def teacher_and_an_evaluation_on_rank_zero():
    model, teacher = DistributedDataParallel(network()), nn.Linear(6, 3).requires_grad_(False)
    optimizer = adam(model)
    for x, _ in batches():
        step(mse_loss(model(x), teacher(x)), optimizer)
        if lk.rank() == 0:
            with torch.no_grad():
                model.module(torch.randn(5, 6))
