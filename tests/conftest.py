import os
from collections import Counter
from pathlib import Path

import pytest
from pool import POOLS

# The server that ranks are forked from must find `warm_imports`.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
)
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"

# Left to `make test-slow`, so that `make test` stays under ten minutes on two cores.
SLOW = {
    *("accelerate", "as_written", "cheap_ops", "compiled_blocks", "dead_rows", "estimates"),
    *("examples", "experts", "flex_attention", "generation", "head", "lightning", "loops"),
    *("manual", "models", "op_infos", "pipelines", "storage", "trainer", "verify"),
    *("checkpoint_faults", "flash_attention", "packed_training", "run_command", "differential"),
}
# Every second case of these sweeps is left to `make test-extended`, so that CI stays under an hour.
LONG_SWEEPS = {
    "test_a_budget_is_met_with_no_more_arithmetic",
    "test_a_step_waits_once_for_its_masks_and_never_for_those_of_shapes",
    "test_a_users_own_mixture",
    "test_accumulation_and_longer_batches_keep_the_budget",
    "test_any_plan_is_right",
    "test_compiled_gradients_match_one_device",
    "test_each_kernel_merges_to_whole_attention",
    "test_experts_combine_with_other_roles",
    "test_generate",
    "test_layer_matches_kernel_semantics",
    "test_model_is_split",
    "test_new_shapes_share_one_symbolic_program",
    "test_no_op_is_wrong_and_few_raise",
    "test_other_images_in_each_batch_need_no_new_plan",
    "test_other_models_generate_from_each_ranks_own_prompts",
    "test_packing_takes_few_captures",
    "test_padded_rows_too_are_one_devices",
    "test_parity",
    "test_parity_on_one_axis",
    "test_random_cuts_schedules_and_counts",
    "test_recurrent_models_need_no_program_for_each_length",
    "test_roles_give_the_same_numbers",
    "test_shapes_that_keep_changing",
    "test_stock_models",
    "test_the_masks_values_decide_on_a_variable_length_call",
    "test_under_each_role",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    case_counts = Counter()
    for item in items:
        is_slow = item.path.stem.removeprefix("test_") in SLOW
        if is_slow:
            item.add_marker("slow")
        if (is_slow or item.path.parent.name == "gpu") and item.originalname in LONG_SWEEPS:
            if case_counts[item.path, item.originalname] % 2:
                item.add_marker("extended")
            case_counts[item.path, item.originalname] += 1


@pytest.fixture(scope="session", autouse=True)
def close_pools():
    yield
    for pool in POOLS.values():
        pool.close()
