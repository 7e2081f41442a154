"""The operator that stands for packed attention in a compiled graph."""

import torch

from lorakit.kernels.attention_operator import attend, attention_handle
from lorakit.kernels.lean_blocks import rebuilding, rebuilt_in_backward

CPU = torch.device("cpu")


def test_backward_repeats_the_dropout_and_leaves_the_generator_alone():
    def function(settings, query, key, value):
        return torch.nn.functional.dropout(query * key + value, 0.5)

    states, results = [torch.rand(5, 2, 4, requires_grad=True) for _ in range(3)], []
    for run in (
        lambda: attend(attention_handle(function, CPU), states, "", True),
        lambda: function("", *states),
    ):
        torch.manual_seed(0)
        output, between = run(), torch.rand(1)
        results.append([output, between, *torch.autograd.grad(output.sum(), states), torch.rand(1)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_forward_may_test_a_kernels_gradients():
    def function(settings, query, key, value):
        with torch.enable_grad():
            leaf = torch.ones((), requires_grad=True)
            return value * torch.autograd.grad(3 * leaf, leaf)[0]

    assert attend(attention_handle(function, CPU), [torch.ones(1, 1, 1)] * 3, "", False).item() == 3


def test_output_whose_memory_the_graph_reuses_is_not_rebuilt():
    handle = attention_handle(lambda settings, query, *_: rebuilt_in_backward(torch.neg, query), CPU)
    weight = torch.ones(1, requires_grad=True)
    with rebuilding():
        output = attend(handle, [torch.ones(1, 1, 1)] * 3, "", False)
        output.data.fill_(7)  # Inductor's kernels don't count their writes either.
        (output * weight).sum().backward()
    assert weight.grad.item() == 7
