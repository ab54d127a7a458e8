"""The compiled and the captured step, compared with the eager one.

Each mode runs in a child process of each rank, so a crash or a hang costs only that mode's row of the report.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from f2c import distributed
from f2c.doctor.machine import Verdict
from f2c.doctor.step_trial import CONFIG_FILE, RESULT_FILE
from f2c.progress import say
from f2c.training.config import Config

TRIAL_COMMAND = [sys.executable, "-m", "f2c.doctor.step_trial"]
TIMEOUT_SECONDS = 900
_POLL_SECONDS = 0.1
_ROUNDING_MULTIPLE, _MIN_TOLERANCE = 2, 0.02  # the limit of a relative error, from that of a perturbed eager step
_MIN_SPEEDUP = 1.03  # below it, another mode is not worth recommending
type Results = dict[str, Tensor]


class Mode(NamedTuple):
    compile: bool | str
    capture: bool

    def format_keys(self) -> str:
        return f"train.compile={self.compile} train.capture={self.capture}".lower()


class TrialError(Exception):
    pass


def _wait_for_children(child: subprocess.Popen) -> str | None:
    """Return why this rank's `child` did not finish, or None. All ranks stop waiting once any child has failed."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        code = child.poll()
        any_running, any_failed, timed_out = distributed.host_max(
            [code is None, bool(code), time.monotonic() > deadline]
        )
        if code:
            return f"signal {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
        if any_failed:
            return "another rank failed"
        if not any_running:
            return None
        if timed_out:
            return f"timed out after {TIMEOUT_SECONDS} s"
        time.sleep(_POLL_SECONDS)


def _run_in_child(config: Config, mode: Mode, row_count: int) -> Results:
    say(f"Trying {mode.format_keys()}" + (". Compiling can take minutes." if mode.compile else "."))
    config = config.model_copy(update={"train": config.train.model_copy(update=mode._asdict())})
    environment = os.environ | {"TORCHELASTIC_USE_AGENT_STORE": "True"}  # the children reuse their parents' store
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+", errors="replace") as log:
        Path(directory, CONFIG_FILE).write_text(config.model_dump_json())
        command = [*TRIAL_COMMAND, directory, str(row_count)]
        with subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True) as child:
            try:
                failure = _wait_for_children(child)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # with its compiler processes
        if failure:
            log.seek(0)
            errors = [line.strip()[:200] for line in log if "Error" in line]
            raise TrialError(": ".join([failure, *errors[-1:]]))
        return safetensors.torch.load_file(Path(directory, RESULT_FILE))


def _compare_with_eager(results: Results, eager: Results) -> tuple[str, bool]:
    """Return a description of the differences, and whether rounding explains them on every rank."""
    descriptions, agrees = [], True
    for name in ("loss", "gradient"):
        reference = eager[name].double()
        error, rounding_error = (
            float((value - reference).norm() / reference.norm().clamp_min(1e-12))
            for value in (results[name], eager[f"perturbed_{name}"])
        )
        tolerance = _ROUNDING_MULTIPLE * rounding_error + _MIN_TOLERANCE
        descriptions.append(f"{name} by {error:.2%} (limit {tolerance:.1%})")
        agrees &= error <= tolerance
    return "differs from eager in " + " and ".join(descriptions), all(distributed.gather_objects(agrees))


def check_step_modes(config: Config, device: torch.device, row_count: int) -> Iterator[tuple[str, Verdict]]:
    """Yield a row for each mode, and one with the keys to set. Only a failure of the configured mode is unfit."""
    compile_mode = config.train.compile_mode(device)
    configured = Mode(True if compile_mode == "default" else compile_mode or False, config.train.capture)
    modes = {"eager": Mode(False, False)}
    if configured.compile or device.type == "cuda":
        modes["compiled"] = Mode(configured.compile or True, False)
    if device.type == "cuda" and not config.train.checkpoint_activations:
        modes["captured"] = Mode(bool(configured.compile), True)
    if len(modes) == 1:
        yield "mode", Verdict("eager, as on any CPU: add train.compile=true to try the compiled step")
        return
    eager, step_seconds = None, {}
    for name, mode in modes.items():
        try:
            results = _run_in_child(config, mode, row_count)
        except TrialError as error:
            yield name, Verdict(f"fails ({error})")
            if eager is None:
                break
            continue
        seconds = float(results["step_seconds"])
        description, agrees = f"{row_count / seconds:,.0f} images/s for a rank", True
        if eager is None:
            eager = results
        else:
            differences, agrees = _compare_with_eager(results, eager)
            description += f", after a warm-up of {float(results['warm_up_seconds']):,.0f} s; {differences}"
        if agrees:
            step_seconds[mode] = seconds
        yield name, Verdict(description if agrees else f"is wrong: {description}")
    yield "mode", _recommend_mode(configured, step_seconds)


def _recommend_mode(configured: Mode, step_seconds: dict[Mode, float]) -> Verdict:
    """`step_seconds` has the modes that passed."""
    if not step_seconds:  # as on a GPU that admits only one process
        return Verdict("not compared, since a child process cannot run the eager step")
    fastest = min(step_seconds, key=step_seconds.__getitem__)
    if configured not in step_seconds:
        return Verdict(f"{configured.format_keys()} fails", f"Set {fastest.format_keys()}.")
    if (speedup := step_seconds[configured] / step_seconds[fastest]) >= _MIN_SPEEDUP:
        return Verdict(f"set {fastest.format_keys()}, which is {speedup:.2f} times as fast as the config")
    return Verdict(f"keep {configured.format_keys()}")
