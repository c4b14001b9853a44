"""Long loops are cut short, and what the skipped steps would do is not lost."""

import re

import pytest

from netfit.units import MIB
from tests.pytorch.networks import requested

TRAINING = """
model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512)).to(device)
optimizer = torch.optim.Adam(model.parameters())
def batch(rows=512):
    return torch.rand(rows, 512, device=device)
def train(rows=512):
    optimizer.zero_grad()
    model(batch(rows)).sum().backward()
    optimizer.step()
"""
"""It ends on line 11."""


def finding(answer, name):
    return next(each for each in answer.findings if each.id == name)


def test_what_follows_a_long_training_is_reached(script):
    answer = script(f"""{TRAINING}
for epoch in range(300):
    for step in range(40_000):
        train()
with torch.no_grad():
    model.eval()(batch(100_000))
""")
    assert requested(answer) > 3 * 100_000 * 512 * 4
    assert len(answer.timeline.trace.events) < 20_000
    assert [re.search(r"of ([\d,]+),", each)[1] for each in answer.caveats] == ["40,000", "300"]
    assert f"{script.name}:17" in finding(answer, "evaluation-peak").message


@pytest.mark.parametrize(
    "loop",
    [
        "for step in range(10**6):\n    train()\n    if step % 5000 == 0 and step: batch(10**5)",
        "for step, _ in enumerate(range(10**6)):\n    train()\n    if (step + 1) % 5000: continue\n    batch(10**5)",
        "step = 0\nwhile True:\n    train()\n    step += 1\n    if not step % 5000: batch(10**5)",
        "for epoch in range(10**6):\n    train()\n    if epoch > 5000: batch(10**5)",
        "for _ in range(10**6):\n    nn.MSELoss()(model(batch()), batch()).backward()\nbatch(10**5)",
        "for epoch in range(10**6):\n    train()\n    if epoch + 1 == 5000: batch(10**5)",
        "steps = [70, 90]\nfor epoch in range(999):\n    train(10**5 if epoch in steps else 512)",
        "for epoch in range(999):\n    train(512 + epoch % 7)\n    if 400 <= epoch < 500: batch(10**5)",
        "[train() for _ in range(10**6)], sum(train() or 0 for _ in range(10**6))\nbatch(10**5)",
    ],
    ids=["periodic", "continue", "while", "late", "new modules", "once", "milestones", "a stretch", "comprehensions"],
)
def test_what_happens_only_now_and_then_is_seen(script, loop):
    answer = script(TRAINING + loop)
    assert requested(answer) > 10**5 * 512 * 4
    assert not answer.lower_bound


def test_a_branch_that_is_never_taken_is_not_made_to_be(script):
    assert (
        requested(script(f"{TRAINING}for epoch in range(999):\n    train(10**5 if epoch == 999 else 512)")) < 64 * MIB
    )


@pytest.mark.parametrize("batches", ["cycle()", "iter(loader)"])
def test_batches_that_are_drawn_with_next_do_not_end_early(script, batches):
    script.passes(f"""{TRAINING}
loader = torch.utils.data.DataLoader(torch.arange(10**4))
def cycle():
    while True:
        for each in loader:
            yield each
batches = {batches}
for _ in range(30):
    for step in range(300):
        train(512 + int(next(batches)) % 2)
""")


def test_a_comprehension_that_is_cut_has_all_its_items(script):
    answer = script.passes(f"{TRAINING}assert len([model(batch()).sum().item() for _ in range(10**4)]) == 10**4")
    assert "cut short" in answer.caveats[0]


def test_accumulation_reaches_the_optimizers_step(script):
    answer = script(f"""{TRAINING}
for step in range(10**6):
    model(batch()).sum().backward()
    if (step + 1) % 1000 == 0:
        optimizer.step()
assert optimizer.state
""")
    assert not answer.lower_bound


@pytest.mark.parametrize(
    ("keeping", "name"),
    [
        ("kept.append(model(batch()).sum())", "kept-graph"),
        ("kept.append(model(batch()).detach())", "leak"),
        ("kept = [torch.cat([*kept, model(batch()).detach()])]", "leak"),
    ],
)
def test_a_leak_is_carried_to_the_loops_end(script, keeping, name):
    source = f"{TRAINING}kept = []\nfor step in range(1500):\n    {keeping}"
    whole, cut = script(source, options={"whole_loops": True}), script(source, budget="1GiB")
    assert any("cut short" in each for each in cut.caveats)
    assert requested(cut) == pytest.approx(requested(whole), rel=0.01)
    message = finding(cut, name).message
    assert f"{script.name}:14" in message
    full = int(re.search(r"step ([\d,]+) of 1,500", message)[1].replace(",", ""))
    room = 1024 * MIB - whole.timeline.baseline_bytes
    assert full == pytest.approx(1500 * room / requested(whole), rel=0.05)


def test_a_generator_tells_the_loop_that_it_feeds_how_long_it_is(script):
    feeding = "def feed():\n    for _ in range(9000):\n        yield batch()\n"
    answer = script(
        f"{TRAINING}{feeding}kept = []\nfor x in feed():\n    kept.append(model(x).detach())", budget="2GiB"
    )
    full = re.search(r"step ([\d,]+) of 9,000", finding(answer, "leak").message)[1]
    assert 1750 < int(full.replace(",", "")) < 1800


def test_a_leak_in_a_loop_of_unknown_length_is_a_lower_bound(script):
    answer = script(f"{TRAINING}kept = []\nwhile True:\n    kept.append(model(batch()).sum())")
    assert answer.verdict == "unknown"
    assert "Memory runs out at about step" in finding(answer, "kept-graph").message


def test_a_leak_that_a_generator_feeds_is_followed_to_its_end(script):
    loop = f"{TRAINING}kept = []\nfor each in (batch() for _ in range(60)):\n    kept.append(model(each).sum())"
    answer = script(loop)
    assert not answer.lower_bound
    assert requested(answer) == requested(script(loop, options={"whole_loops": True}))


@pytest.mark.parametrize("rows", ["512", "512 + step * 37 % 101", "612 - step * 37 % 101"])
def test_what_is_made_of_a_loops_results_has_its_full_size(script, rows):
    source = f"""{TRAINING}
found, history = [], []
with torch.no_grad():
    for step in range(1500):
        hidden = model(batch({rows}))
        found.append(hidden[:16].clone())
        history.extend([step, step])
found = torch.cat(found)
assert abs(len(found) - 16 * 1500) <= 16 and abs(len(history) - 3000) <= 2
scores = found @ found.T
"""
    answer = script(source)
    assert any("cut short" in each for each in answer.caveats)
    assert requested(answer) == pytest.approx(requested(script(source, options={"whole_loops": True})), rel=0.03)


def test_lists_too_long_to_fill_out_are_called_short(script):
    answer = script(f"{TRAINING}kept = []\nfor _ in range(10**6):\n    kept.append(model(batch()).detach().cpu())")
    assert "left short" in answer.caveats[0]


@pytest.mark.parametrize("loop", ["for _ in range(10**6)", "while True"])
def test_a_queue_grows_only_until_it_is_full(script, loop):
    queue = "from collections import deque\nkept = deque(maxlen=900)\n"
    answer = script(f"{TRAINING}{queue}{loop}:\n    kept.append(model(batch()).detach())")
    assert not answer.lower_bound
    assert requested(answer) == pytest.approx(900 * MIB, rel=0.03)


def test_a_queue_of_other_tensors_does_not_end_a_leak(script):
    answer = script(f"""{TRAINING}
from collections import deque
recent, total = deque(maxlen=100), 0
for _ in range(2000):
    total = total + model(batch()).sum()
    recent.append(total.detach().clone())
""")
    assert requested(answer) > 2000 * 3 * MIB


def test_a_queue_that_is_full_does_not_grow_in_later_episodes(script):
    episodes = "for _ in range(600):\n    for _ in range(10**4):\n        kept.append(model(batch()).detach())"
    answer = script(f"{TRAINING}from collections import deque\nkept = deque(maxlen=900)\n{episodes}")
    assert requested(answer) == pytest.approx(900 * MIB, rel=0.05)


@pytest.mark.parametrize("rising", [range(5), range(97, 101)], ids=["at first", "at the cut"])
def test_sizes_that_happen_to_rise_are_no_leak(script, rising):
    rows = f"600 + step if step in {rising} else 512 + step * 37 % 61"
    answer = script(f"{TRAINING}for step in range(10**6):\n    x = batch({rows})\n    train(len(x))")
    assert requested(answer) < 64 * MIB


def test_a_loss_made_of_new_modules_does_not_keep_a_loop_going(script):
    loop = "for _ in range(10**6):\n    nn.Sequential(nn.ReLU(), nn.Softmax(1))(model(batch())).sum().backward()"
    assert len(script(TRAINING + loop).timeline.trace.events) < 2000


def test_the_history_of_lbfgs_fills(script):
    answer = script("""
        image = torch.ones(1 << 20, device=device, requires_grad=True)
        optimizer = torch.optim.LBFGS([image], history_size=30)
        def closure():
            optimizer.zero_grad()
            (loss := image.square().sum()).backward()
            return loss
        for _ in range(300):
            optimizer.step(closure)
    """)
    assert 60 * 4 * MIB < requested(answer) < 75 * 4 * MIB


def test_the_longest_batch_is_sought_and_run(script):
    answer = script(f"""{TRAINING}
rows = [torch.ones(9000 if index == 900 else 100 + index % 7, 512) for index in range(1000)]
for each in torch.utils.data.DataLoader(rows, None):
    train(len(each))
""")
    assert 9000 * 512 * 4 in {buffer.size for buffer in answer.timeline.buffers}
    assert "between 100x512 and 9000x512" in answer.caveats[0]


def test_loops_that_build_or_belong_to_a_model_run_whole(script):
    script.passes("""
        class Recurrent(nn.Linear):
            def forward(self, x):
                for self.step in range(3000):
                    x = super().forward(x)
                return x
        layers = []
        for _ in range(300):
            layers.append(nn.Linear(2, 2).cuda())
        model = Recurrent(2, 2).cuda()
        with torch.no_grad():
            model(torch.ones(2).cuda())
        assert (len(layers), model.step) == (300, 2999)
    """)


def test_the_usual_mistakes_are_named_with_their_lines(script):
    forgot = script(f"{TRAINING}train()\nmodel.eval()(batch(9000))")
    assert f"{script.name}:13" in finding(forgot, "missing-no-grad").message
    kept = script(
        f"{TRAINING}for _ in range(3):\n    y = model(batch(9000))\n    y.sum().backward()\n    optimizer.step()"
        "\nbatch(60_000)"
    )
    assert finding(kept, "kept-output").bytes == 9000 * 512 * 4
    assert "missing-no-grad" not in {each.id for each in kept.findings}


def test_the_peak_is_split_by_line_and_the_line_that_runs_out_is_named(script):
    answer = script('a = torch.ones(1 << 30, device="cuda")\nb = torch.ones(3 << 30, device="cuda")')
    lines = [(each["line"], each["bytes"]) for each in answer.to_dict()["lines"]]
    assert lines == [(f"{script.name}:5", 12 << 30), (f"{script.name}:4", 4 << 30)]
    assert f"It would run out of memory at {script.name}:5" in str(answer)
    assert f"{script.name}:5" in answer.to_html()


@pytest.mark.parametrize(("side", "most_read"), [("64", 30), ("64 + index // 20", 250)])
def test_images_of_one_shape_are_not_all_read(script, side, most_read):
    script.passes(f"""
        class Images(list):
            def __getitem__(self, index):
                read.append(index)
                return torch.rand(3, {side}, 64), 1
        read = []
        last = [image for image, _ in torch.utils.data.DataLoader(Images(range(256)), 1)][-1]
        assert {most_read} - 30 < len(read) < {most_read} and last.shape[2] == (lambda index: {side})(255)
    """)
