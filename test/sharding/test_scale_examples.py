"""The mixture of experts, and the pipeline of a large Llama on `NULL` devices."""

import math
import re

import pytest
import torch
from experts import Experts

from minitensor import Shard, Tensor, nn, parallel
from test.common import close, devices, normal, run_python


def token_by_token(x, router, up, down, top, seats):
    out = torch.zeros_like(x)
    for group, tokens in enumerate(x):
        gates, experts = (tokens @ router).softmax(-1).topk(top)
        taken = [0] * len(up)
        for choice in range(top):
            for at, expert in enumerate(experts[:, choice].tolist()):
                taken[expert] += 1
                if taken[expert] <= seats:
                    hidden = torch.nn.functional.gelu(tokens[at] @ up[expert], approximate="tanh")
                    out[group, at] += gates[at, choice] * hidden @ down[expert]
    return out


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.long)])
def test_experts_give_what_routing_each_token_gives(count):
    Tensor.manual_seed(0)
    model, x = Experts(4, 6, 4, 2, 0.8, list(devices(count))), normal(4, 7, 4)
    ours = [Tensor(x).shard(devices(count), 0), *nn.state.get_parameters(model)]
    theirs = [torch.tensor(x.requires_grad_().numpy(), requires_grad=True) for x in ours]
    expected = token_by_token(*theirs, 2, math.ceil(0.8 * 2 * 7 / 4))
    out, _ = model(ours[0])
    out.realize(*(gradients := out.square().sum().gradient(*ours)))
    close(out, expected)
    for a, b in zip(gradients, torch.autograd.grad(expected.square().sum(), theirs), strict=True):
        close(a, b, 1e-4)
    assert out.placement == gradients[2].placement == (Shard(0),)


def test_tokens_travel_by_all_to_all_and_no_expert_does():
    names = list(devices(4, "NULL"))
    model, x = Experts(32, 512, 8, 2, 1.0, names), Tensor.empty(4, 64, 32).shard(names, 0)
    optimizer = nn.optim.SGD([x, *nn.state.get_parameters(model)])

    def loss(x):
        out, imbalance = model(x)
        return out.square().sum() + imbalance

    cost = parallel.predict(model, loss, x, optimizer=optimizer)
    sent = 4 * 2 * 4 * 64 * 32 * 4 * 3 // 4  # there and back, in both passes
    assert cost.collectives["all_to_all"] == (4, sent)
    assert cost.bytes_moved - sent < 7 * model.router.nbytes()


@pytest.mark.long
def test_a_pipeline_of_llama_blocks_moves_what_the_textbook_says():
    sizes = ["--pp", 2, "--dp", 4, "--layers", 4, "--microbatches", 4]
    done = run_python("examples/pipeline_llama.py", *sizes)
    assert done.returncode == 0, done.stderr
    *stages, moved = (tuple(map(float, x)) for x in re.findall(r"(\S+\.\d) +(\S+)\n", done.stdout))
    assert moved[0] == moved[1] > 0
    assert len(stages) == 2
    assert all(textbook < predicted < textbook + 10 for predicted, textbook in stages)
