"""What a script sees of the card. Each script makes its own assertions."""

import pytest

import netfit
from netfit.devices.lookup import find_device
from netfit.units import MIB
from tests.pytorch.networks import mlp, requested


def test_tensors_say_where_they_are(script):
    script.passes("""
        host = torch.rand(2000, 2000)
        card = host.cuda()
        assert (host.device.type, host.is_cuda, host.is_meta) == ("cpu", False, False)
        assert (card.device, card.is_cuda, card.is_meta, card.get_device()) == (torch.device("cuda:0"), True, False, 0)
        assert (card + 1).is_cuda and card.to(0) is card and not card.cpu().is_cuda and host.to(card).is_cuda
        assert card.new_zeros(3).is_cuda and card.new_tensor([1]).is_cuda and torch.zeros_like(card).is_cuda
        assert card.type() == "torch.cuda.FloatTensor" and host.type(torch.cuda.HalfTensor).dtype == torch.half
        assert torch.cuda.FloatTensor(2, 3).is_cuda and torch.empty(3, device="meta").is_meta
        assert torch.zeros(3, device=0).is_cuda and torch.ones_like(host, device=0).is_cuda
        assert torch.device(0) == card.device and isinstance(card.device, torch.device)
        assert nn.functional.one_hot(torch.tensor([1], device="cuda"), 3).is_cuda
        assert torch.rand(3, device="cuda", generator=torch.Generator("cuda").manual_seed(1)).is_cuda
        assert torch.ones(3, pin_memory=True).pin_memory().to("cuda", non_blocking=True).is_cuda
        with torch.device("cuda"):
            assert nn.Linear(2, 2).weight.is_cuda and torch.tensor([1.0]).is_cuda
    """)


def test_the_card_is_the_chosen_one(script):
    script.passes(f"""
        assert torch.cuda.device_count() == 1 and "T4" in torch.cuda.get_device_name()
        assert torch.cuda.get_device_capability() == (7, 5) and not torch.cuda.is_bf16_supported(False)
        assert torch.cuda.get_device_properties(0).total_memory == {find_device("t4").memory}
        assert torch.accelerator.current_accelerator().type == "cuda"
    """)


def test_memory_is_answered_from_the_replay(script):
    script.passes("""
        before, free = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]
        big = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_allocated() - before == 100 << 20 == free - torch.cuda.mem_get_info()[0]
        del big
        assert torch.cuda.memory_allocated() == before and torch.cuda.memory_reserved() > 100 << 20
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 2 << 20 and torch.cuda.max_memory_allocated() > 100 << 20
    """)


def test_values_that_follow_from_constants_are_exact(script):
    answer = script.passes("""
        lengths = torch.tensor([3, 1, 2]).cuda()
        mask = torch.arange(4, device="cuda") < lengths[:, None]
        assert mask.sum().item() == 6 and lengths.max() == 3 and mask.nonzero().shape == (6, 2)
        assert (lengths * 2).tolist() == [6, 2, 4] and lengths.cpu().numpy().sum() == 6
    """)
    assert answer.warnings == []


def test_a_stream_does_not_reuse_anothers_blocks(script):
    source = """
        torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
        with torch.cuda.stream({}):
            torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
    """
    one, two = (script(source.format(stream)) for stream in (None, "torch.cuda.Stream()"))
    assert two.peak_bytes - one.peak_bytes == 100 * MIB


def test_the_allocators_settings_are_read_from_the_environment(script):
    source = """
        import os
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:{}"
        for size in (100, 200, 300):
            torch.empty(size << 20, dtype=torch.uint8, device="cuda")
    """
    plain, expandable = (max(script(source.format(each)).timeline.reserved) for each in (False, True))
    assert (plain, expandable) == (600 * MIB, 300 * MIB)


def test_mixed_precision_with_a_scaler_steps_the_optimizer(script):
    script.passes("""
        model = nn.Linear(8, 8).cuda()
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
        data = torch.utils.data.TensorDataset(torch.rand(8, 8))
        for (x,) in torch.utils.data.DataLoader(data, 4, num_workers=2, pin_memory=True, persistent_workers=True):
            with torch.autocast("cuda"):
                y = model(x.cuda())
            assert y.dtype == torch.float16
            scaler.scale(y.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert len(optimizer.state) == 2
    """)


def test_a_thread_sees_the_card_too(script):
    script.passes("""
        from concurrent.futures import ThreadPoolExecutor
        assert ThreadPoolExecutor().submit(lambda: torch.ones(9).cuda() * 2).result().is_cuda
    """)


@pytest.mark.parametrize("device", ["t4", "cpu"])
def test_a_script_that_spells_out_the_built_in_loop_gets_its_answer(script, device):
    model = mlp(256, 3)
    spelled = script(
        f"""
        model = nn.Sequential({", ".join(f"nn.{layer}" for layer in model)}).to(device)
        x = torch.randn(512, 256, device=device)
        optimizer, target = torch.optim.Adam(model.parameters()), torch.zeros(512, dtype=torch.long, device=device)
        def step():
            global output
            model.zero_grad()
            output = model(x)
            nn.functional.cross_entropy(output, target).backward()
            optimizer.step()
        for _ in range(1000):
            step()
        """,
        device,
    )
    built_in = netfit.estimate(model, mode="train", batch=512, device=device)
    assert requested(spelled) == pytest.approx(requested(built_in), abs=64)
    assert device == "cpu" or spelled.peak == built_in.peak


@pytest.mark.parametrize("device", ["t4", "cpu"])
def test_a_sampler_inside_a_model_keeps_to_its_cap(script, device):
    source = """
        class Sampler(nn.Linear):
            def forward(self, x):
                found = torch.where(super().forward(x)[:, 0] > 0)[0]
                mask = torch.zeros(len(x), dtype=torch.bool, device=x.device)
                mask[found[torch.randperm(len(found))[:20]]] = True
                return x[mask]
        assert Sampler(4, 4).to(device)(torch.rand(500, 4, device=device)).shape == (20, 4)
    """
    assert "made-up scores" in script.passes(source, device=device).warnings[0]


def test_the_default_tensor_type_may_be_the_cards(script):
    script.passes("""
        torch.set_default_tensor_type("torch.cuda.HalfTensor")
        assert (torch.ones(2).is_cuda, nn.Linear(2, 2).weight.dtype) == (True, torch.half)
        torch.set_default_tensor_type(torch.FloatTensor)
        assert (torch.ones(2).is_cuda, torch.ones(2).dtype) == (False, torch.float)
    """)


def test_a_property_that_is_not_in_the_table_of_cards_is_called_a_guess(script):
    answer = script.passes("assert torch.cuda.get_device_properties(0).L2_cache_size > 0")
    assert "L2_cache_size is asked for" in answer.replay.warnings[0]
    lacking = script("x = torch.ones(9).cuda()\ntorch.cuda.get_device_properties(0).pci_bus_id")
    assert "The likely cause is netfit" in lacking.replay.failure
