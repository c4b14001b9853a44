"""The order of calibration's measurements, and the profile that they make."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol

from netfit.analysis.estimate import Estimate
from netfit.analysis.job import Job, prepare
from netfit.calibration import cases
from netfit.devices import Device
from netfit.devices.cudnn import Convolution, Direction
from netfit.devices.profile import Check, Context, MeasuredWorkspace, Profile
from netfit.errors import NetfitError

MEASURING_SECONDS = 210
"""No measurement starts after this long, which leaves time to predict the trials inside five minutes."""

_FIRST_CONVOLUTION = Convolution(1, 16, 16, 16, 16, (3, 3), tensor_cores=True)


class Gpu(Protocol):
    """The card being measured. Sizes are in bytes."""

    card: Device
    software: Mapping[str, str]

    def context(self) -> int:
        """What the process holds on the card outside PyTorch's allocator. The first call creates the context."""

    def caveats(self) -> list[str]:
        """Sentences about how far its readings can be trusted."""

    def cublas_workspace(self) -> int:
        """Multiply matrices for the first time, and say what that left allocated."""

    def workspace(self, conv: Convolution, direction: Direction) -> int | None:
        """What cuDNN takes to run `conv`; None if the card has too little room to tell."""

    def peak(self, job: Job) -> int:
        """Really run a job, and say the most that the process held."""


def calibrate(
    gpu: Gpu, progress: Callable[[str], None] = lambda _: None, clock: Callable[[], float] = time.monotonic
) -> Profile:
    """Measure `gpu`. The trials run before the convolutions, whose many kernels would inflate their context."""
    deadline = clock() + MEASURING_SECONDS
    notes: list[str] = []

    progress("Measuring the context and the libraries")
    idle = gpu.context()
    cublas_workspace = gpu.cublas_workspace()
    with_cublas = gpu.context()
    gpu.workspace(_FIRST_CONVOLUTION, Direction.FORWARD)
    with_cudnn = gpu.context()

    ran = _run_trials(gpu, lambda: clock() < deadline, progress, notes)
    with_networks = gpu.context()

    progress("Measuring cuDNN's workspaces")
    workspaces = _measure_workspaces(gpu, lambda: clock() < deadline, notes)
    context = Context(idle, with_cublas, with_cudnn, with_networks, gpu.context())

    assert gpu.card.memory is not None
    assert gpu.card.compute_capability is not None
    profile = Profile(
        card=gpu.card.description,
        memory=gpu.card.memory,
        compute_capability=gpu.card.compute_capability,
        software=gpu.software,
        context=context,
        cublas_workspace=cublas_workspace,
        workspaces=workspaces,
    )
    progress("Checking netfit's predictions")
    checks = _check(ran, Device.from_profile("profile", profile), notes)
    return replace(profile, checks=checks, note=" ".join([*gpu.caveats(), *notes]))


def _run_trials(
    gpu: Gpu, in_time: Callable[[], bool], progress: Callable[[str], None], notes: list[str]
) -> dict[str, tuple[Job, int]]:
    ran = {}
    for trial in cases.TRIALS:
        if not in_time():
            notes.append(f"There was no time to run '{trial.name}'.")
            continue
        progress(f"Running {trial.name}")
        try:
            job = prepare(trial.model, **(trial.settings | {"device": "cuda"}))
            ran[trial.name] = job, gpu.peak(job)
        except NetfitError as error:
            notes.append(_failure(trial.name, "run", error))
    return ran


def _measure_workspaces(gpu: Gpu, in_time: Callable[[], bool], notes: list[str]) -> tuple[MeasuredWorkspace, ...]:
    wanted = [(conv, direction) for conv in cases.convolutions() for direction in Direction]
    measured = []
    for conv, direction in wanted:
        if not in_time():
            break
        if (size := gpu.workspace(conv, direction)) is not None:
            measured.append(MeasuredWorkspace(conv, direction, size))
    if len(measured) < len(wanted):
        notes.append(f"There was time and room to measure {len(measured)} of {len(wanted)} workspaces.")
    return tuple(measured)


def _check(ran: Mapping[str, tuple[Job, int]], device: Device, notes: list[str]) -> tuple[Check, ...]:
    checks = []
    for name, (job, measured) in ran.items():
        try:
            predicted = Estimate(job.on(device)).peak
        except NetfitError as error:
            notes.append(_failure(name, "predicted", error))
        else:
            checks.append(Check(name, predicted.likely, predicted.low, predicted.high, measured))
    return tuple(checks)


def _failure(name: str, verb: str, error: NetfitError) -> str:
    return f"'{name}' could not be {verb} ({error!s:.200})."
