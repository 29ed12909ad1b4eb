"""The `shardwright` command. It lies outside the library so that `--help` need not load torch."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

_MODEL = "a hub name, a folder, a config.json, or package.module:factory"


def _add_job_arguments(parser: argparse.ArgumentParser, batch: int, tokens: int) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("--devices", metavar="N", help="how many; the mesh's shape is then searched")
    add("--mesh", help="such as 8x8 or dp=8,tp=8")
    add(
        "--roles", help="such as fsdp,tensor or dp=fsdp; also auto, data, context, expert, pipeline"
    )
    parser.set_defaults(usual_shape=(batch, tokens))
    add("--batch", help=f"sequences a step, over all devices (default {batch})")
    add("--seq", help=f"tokens a sequence, such as 8192 or 128k (default {tokens})")
    cards = "h100, h200, b200, a100-80gb, a100-40gb, l40s, rtx4090"
    add("--cluster", help=f"{cards}, cpu or a TOML file (default: this machine)")
    add("--gpus-per-node", metavar="N", help="in place of the cluster's own number")
    add("--network", metavar="RATE", help="of a whole node, such as 100Gb/s")
    add("--lora", metavar="RANK", help="train adapters of this rank on all linear layers")
    add("--memory", help="the most that a device may hold, such as 70GiB")
    add("--recompute", choices=["auto", "none", "full"], default="auto")
    add("--optimizer", choices=["adamw", "sgd"], default="adamw")
    add("--accumulate", action="store_true", help="gradients are kept between batches")
    add("--imbalance", type=float, help="times its share of tokens that a rank's experts can hold")
    add("--microbatches", type=int, help="how many; by default it is searched")
    add("--outputs", default="all", help="all, masked, or loss if training needs nothing else")
    add(
        "--precision",
        choices=["mixed", "bf16", "fp32"],
        help="mixed stores float32 and computes in bfloat16 (default: mixed on GPUs, else fp32)",
    )


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="shardwright", description="Plans and checks sharded training.")
    commands = parser.add_subparsers(dest="command", required=True)

    plan = commands.add_parser("plan", help="find the fastest split that fits; fetches no weights")
    _add_job_arguments(plan, batch=8, tokens=1024)
    plan.add_argument("--json", action="store_true", help="print the plan as JSON")
    plan.add_argument("--save", metavar="FILE", help="for parallelize(plan=...)")
    plan.add_argument("--html", metavar="FILE", help="write a report")
    plan.add_argument("--compare", metavar="FILE", help="set a saved plan beside this one")

    verify = commands.add_parser("verify", help="compare local CPU ranks with one process")
    _add_job_arguments(verify, batch=4, tokens=16)

    calibrate = commands.add_parser("calibrate", help="measure this machine and write a profile")
    calibrate.add_argument(
        "--out", default="cluster.toml", metavar="FILE", help="default %(default)s"
    )
    calibrate.add_argument(
        "--ranks", help="to start, unless under torchrun (default: each GPU, or 2)"
    )

    run = commands.add_parser(
        "run", help="run a script with its trainer sharded", allow_abbrev=False
    )
    _add_run_arguments(run)
    return parser


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="YAML with options of parallelize; flags override it")
    add("--mesh", help="such as 8x8 or dp=8,tp=8")
    add("--roles", help="such as fsdp,tensor or dp=fsdp")
    add("--memory", help="the most that a device may hold, such as 70GiB")
    add("--recompute", choices=["auto", "none", "full"])
    add("--microbatches", metavar="N", help="how many; by default it is searched")
    add("--outputs", choices=["all", "masked", "loss"])
    add("--compile", help="auto, true, false or a backend's name")
    add("--cluster", help="a built-in name or a TOML file (default: this machine)")
    add("--plan", metavar="FILE", help="a saved plan for local batches")
    add("--weights", metavar="PATH", help="for a model that the script builds on meta")
    add("script", metavar="SCRIPT")
    add("script_arguments", nargs=argparse.REMAINDER, help="passed to the script")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    from shardwright import ShardingError

    try:
        if options.command == "run":
            from shardwright_cli.run import run_script

            return run_script(options)
        from shardwright_cli import commands

        return getattr(commands, options.command)(options)
    except ShardingError as error:
        print(f"shardwright: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
