"""The rules of the context's cost. Published readings set its constants, so they are no test of them."""

from dataclasses import replace

import pytest

import netfit
from netfit.bounds import Bounded
from netfit.devices import CPU, CUDA, Device, cards
from netfit.devices.context import Stack, context_cost, cublas_workspace, cudnn_handle_cost
from netfit.devices.lookup import find_device
from netfit.devices.profile import Context, Profile
from netfit.units import GIB, MIB

CUDA_STACKS = [Stack.CUDA, Stack.CUDNN, Stack.PYTORCH]


def card(multiprocessors, capability=(8, 6)):
    return Device("made-up", "cuda", 16 * GIB, capability, multiprocessors=multiprocessors)


def calibrated(*stages):
    context = Context(*(mib * MIB for mib in stages))
    return Device.from_profile("mine", Profile("Mine", 16 * GIB, (8, 6), {}, context, 5 * MIB, ()))


@pytest.mark.parametrize("stack", CUDA_STACKS)
def test_each_multiprocessor_adds_the_same(stack):
    small, middle, large = (context_cost(card(count), stack).likely for count in (20, 60, 140))
    assert large - middle == 2 * (middle - small) > 0


@pytest.mark.parametrize("stack", CUDA_STACKS)
def test_the_range_for_no_particular_card_holds_the_likely_cost_of_each_recent_one(stack):
    any_card = context_cost(CUDA, stack)
    costs = {each.name: context_cost(each, stack).likely for each in cards() if each.compute_capability >= (7, 0)}
    assert [name for name, cost in costs.items() if not any_card.low <= cost <= any_card.high] == []


@pytest.mark.parametrize("stack", CUDA_STACKS)
def test_naming_the_card_narrows_the_range(stack):
    named, any_card = context_cost(card(68), stack), context_cost(CUDA, stack)
    assert any_card.low < named.low < named.likely < named.high < any_card.high


@pytest.mark.parametrize("capability", [(5, 2), (8, 6)])
def test_loading_cudnn_costs_more_than_cuda_alone(capability):
    plain, with_cudnn = (context_cost(card(40, capability), stack) for stack in (Stack.CUDA, Stack.CUDNN))
    assert with_cudnn.low > plain.low
    assert with_cudnn.likely > plain.likely
    assert with_cudnn.high > plain.high


def test_cudnn_has_fewer_kernels_for_cards_before_volta():
    pascal, volta = (context_cost(card(40, capability), Stack.CUDNN) for capability in ((6, 1), (7, 0)))
    assert pascal.likely < volta.likely


def test_a_profile_takes_the_place_of_the_model():
    mine = calibrated(100, 120, 150, 190, 240)
    assert context_cost(mine, Stack.PYTORCH) == Bounded(190, 150, 240) * MIB
    assert [context_cost(mine, stack).likely for stack in (Stack.CUDA, Stack.CUDNN)] == [120 * MIB, 150 * MIB]
    assert cublas_workspace(mine) == 5 * MIB


@pytest.mark.parametrize("stack", Stack)
@pytest.mark.parametrize("size", [0, 123])
def test_the_users_figure_is_exact_even_with_a_profile(stack, size):
    mine = replace(calibrated(100, 120, 150, 190, 240), context=size)
    assert context_cost(mine, stack) == Bounded.exactly(size)


def test_an_estimate_counts_the_context_once():
    without, with_one = (netfit.estimate("zoo:caffenet", device="t4", options={"context": size}) for size in (0, GIB))
    assert with_one.peak_bytes - without.peak_bytes == GIB


def test_the_cpu_pays_nothing():
    assert context_cost(CPU, Stack.PYTORCH) == cudnn_handle_cost(CPU) == Bounded.exactly(0)


def test_the_cublas_workspace_is_larger_from_hopper_on():
    sizes = [cublas_workspace(find_device(name)) for name in ("cuda", "rtx-4090", "h100", "rtx-5090")]
    assert sizes == [8_519_680, 8_519_680, 32 * MIB, 32 * MIB]
