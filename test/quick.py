"""Which tests `pytest --quick` runs, so that `make test` takes under ten minutes on two cores.

It runs all that are not marked `long`, except that it takes a fixed sample of the costly ones
below. Without the option, as in `make test-all`, nothing is sampled.
"""

import math
import zlib
from collections import defaultdict

# By file or by test function: the share of each function's cases that runs, rounded up.
SHARES = {
    "backends/cuda/test_driver.py::test_each_rank_takes_the_gpu_of_its_local_rank": 1 / 4,
    "backends/cuda/test_driver.py::test_on_the_stand_in": 1 / 2,
    "backends/cuda/test_ptxas.py": 1 / 3,
    "backends/test_conformance.py::test_a_case_gives_the_reference": 1 / 6,
    "backends/test_conformance.py::test_a_jitted_step_trains_and_survives_a_bad_batch": 1 / 4,
    "backends/test_conformance.py::test_changing_sizes_share_kernels": 1 / 6,
    "backends/test_conformance.py::test_loops": 1 / 4,
    "backends/test_drivers.py": 1 / 2,
    "backends/test_sanitizers.py": 1 / 4,
    "backends/test_sanitizers.py::test_the_gpu_schedules_under_oclgrind": 0,
    "codegen/test_convolutions.py": 1 / 2,
    "codegen/test_gpu_families.py": 1 / 4,
    "codegen/test_gpu_serial.py": 1 / 6,
    "codegen/test_schedules.py": 1 / 2,
    "engine/test_templates.py": 1 / 3,
    "loops/test_any_loop.py": 1 / 2,
    "loops/test_recurrent.py": 1 / 2,
    "loops/test_scan.py": 1 / 2,
    "nn/test_everyday.py": 1 / 2,
    "nn/test_quantized.py": 1 / 3,
    "onnx/test_models.py": 1 / 4,
    "onnx/test_operators.py": 1 / 2,
    "schedule/test_fusion.py": 1 / 3,
    "sharding/test_any_program.py": 1 / 4,
    "sharding/test_long_sequences.py": 1 / 2,
    "sharding/test_memory.py": 1 / 2,
    "sharding/test_overlap.py": 1 / 2,
    "sharding/test_pipeline.py": 1 / 2,
    "sharding/test_planner.py": 1 / 4,
    "sharding/test_planner.py::test_the_llama_example_beats_the_plans_by_hand": 0,
    "sharding/test_planner_memory.py": 1 / 2,
    "tensor/test_attention.py": 1 / 2,
    "tensor/test_everyday.py::test_median_of_any_dtype_with_ties_and_nan": 1 / 3,
    "tensor/test_fp8.py": 1 / 2,
    "tensor/test_growth.py": 1 / 2,
    "tensor/test_joins.py": 1 / 2,
    "tensor/test_laziness.py::test_a_chain_of_50_000_ops": 1 / 2,
    "tensor/test_linalg.py": 1 / 2,
    "tensor/test_numbers.py": 1 / 2,
    "tensor/test_ops.py::test_empty_and_size_1_inputs": 1 / 3,
    "tensor/test_ops.py::test_sharded_and_jitted": 1 / 3,
    "tensor/test_ops.py::test_three_uneven_shards": 1 / 2,
    "tensor/test_ops.py::test_values_and_gradients_match_pytorch": 1 / 2,
    "test_llama.py": 1 / 2,
    "test_pretrained.py": 1 / 2,
    "test_training.py": 1 / 2,
    "viz/test_lines.py": 1 / 2,
    "viz/test_page.py": 1 / 2,
    "workers/test_jobs.py": 1 / 2,
}


def sample(items, share):
    """The same cases in each run. They differ in as many of their parameters as can be."""

    def values(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return {(name, id(value)) for name, value in parameters.items()}

    left, chosen, seen = sorted(items, key=lambda x: zlib.crc32(x.name.encode())), [], set()
    for _ in range(math.ceil(len(items) * share)):
        chosen.append(best := max(left, key=lambda item: len(values(item) - seen)))
        left.remove(best)
        seen |= values(best)
    return chosen


def left_out(items):
    functions = defaultdict(list)
    for item in items:
        functions[item.nodeid.removeprefix("test/").partition("[")[0]].append(item)
    dropped = set()
    for name, cases in functions.items():
        if (share := SHARES.get(name, SHARES.get(name.partition("::")[0], 1))) < 1:
            dropped |= {*cases} - {*sample(cases, share)}
    return dropped
