"""The module path under which `measure_model` was released."""

from netfit.measured_run import measure_model as measure_model
