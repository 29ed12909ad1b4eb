"""`shardwright run`: runs a training script with its trainer sharded."""

import runpy
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import yaml
from torch.distributed.fsdp import MixedPrecisionPolicy

from shardwright.errors import ShardingError, unknown
from shardwright.integrations.autopatch import FrameworkPatcher
from shardwright.integrations.model_sharder import OPTIONS, check_option_names
from shardwright.utils.units import parse_count
from shardwright_cli.flags import parse_mesh, parse_roles

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_POLICY_KEYS = ("param_dtype", "reduce_dtype", "output_dtype")
_BOOLEANS = {"true": True, "false": False}


def run_script(arguments: Namespace) -> int:
    script = Path(arguments.script)
    if not script.is_file():
        raise ShardingError(f"The script {script} is not a file.")
    options = read_config(Path(arguments.config)) if arguments.config else {}
    options |= {name: x for name in OPTIONS if (x := getattr(arguments, name, None)) is not None}
    patcher = FrameworkPatcher(convert_options(options))
    patcher.install_patches()
    sys.argv = [str(script), *arguments.script_arguments]
    sys.path.insert(0, str(script.resolve().parent))
    runpy.run_path(str(script), run_name="__main__")
    if not patcher.trainer_count:
        raise ShardingError(
            f"{script} ran unsharded: it created no Trainer of transformers or lightning, and no "
            'Accelerator. In a hand-written loop, call parallelize(model, batch="local").'
        )
    return 0


def read_config(path: Path) -> dict[str, Any]:
    try:
        content = path.expanduser().read_bytes()
        options = yaml.safe_load(content) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise ShardingError(f"Cannot read --config {path}: {error}") from error
    if not isinstance(options, dict):
        raise ShardingError(f"--config {path} must map option names to values.")
    names = (
        [key.value for key, _ in yaml.compose(content, yaml.SafeLoader).value] if options else []
    )
    for name in (name for name in names if names.count(name) > 1):
        raise ShardingError(f"--config {path} has the option {name!r} twice.")
    check_option_names(options)
    return {name: value for name, value in options.items() if value is not None}


def convert_options(options: dict[str, Any]) -> dict[str, Any]:
    """Converts the values that are typed as text, in a flag or in the file."""
    converted = dict(options)
    if isinstance(mesh := options.get("mesh"), str):
        converted["mesh"] = parse_mesh(mesh, None)
    if isinstance(roles := options.get("roles"), (str, list)):
        text = roles if isinstance(roles, str) else ",".join(map(str, roles))
        converted["roles"] = parse_roles(text, converted.get("mesh", 1))
    if isinstance(count := options.get("microbatches"), str) and count != "auto":
        converted["microbatches"] = parse_count(count, "microbatches")
    if isinstance(backend := options.get("compile"), str):
        converted["compile"] = _BOOLEANS.get(backend.lower(), backend)
    if isinstance(policy := options.get("mp_policy"), dict):
        for key, name in policy.items():
            if key not in _POLICY_KEYS:
                raise unknown("mp_policy has the unknown key", key, _POLICY_KEYS)
            if str(name) not in _DTYPES:
                raise unknown(f"mp_policy's {key} is the unknown dtype", name, _DTYPES)
        dtypes: dict[str, Any] = {key: _DTYPES[name] for key, name in policy.items()}
        converted["mp_policy"] = MixedPrecisionPolicy(**dtypes)
    return converted
