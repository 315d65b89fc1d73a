"""The commands' arguments, and the overrides of settings among them."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from srr1_jax.errors import UserError
lazy from srr1_jax.config.manual import help_text
lazy from srr1_jax.config.options import Flag

OVERRIDE = "--config."


class Parser(argparse.ArgumentParser):
    def format_help(self, formatter: argparse.HelpFormatter | None = None) -> str:
        if "--config" not in self.format_usage():
            return super().format_help(formatter)
        settings = help_text(training=self.prog.endswith(("train", "plan")))
        return f"{super().format_help(formatter)}\n{settings}\n"

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def build_parser() -> Parser:
    overrides = "Settings are overridden as in --config.train.steps=10. `srr1 train --help` lists them."
    parser = Parser(
        prog="srr1", description="Train language models to search, refine and reason.", epilog=overrides
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True, help="train, if none is given")

    def command(
        name: str, does: str, config: bool | None = True, function: str = ""
    ) -> argparse.ArgumentParser:
        """`config` says whether --config is required, or with None that the command has none."""
        added = commands.add_parser(name, help=does, description=does, allow_abbrev=False)
        added.set_defaults(function=function or name)
        if config is not None:
            added.add_argument(
                "--config", required=config, help="a config file, a preset's name, or a run's config.json"
            )
        return added

    step = "a workdir (its latest step), or one step's folder"
    checkpoint = f"{step}, or an export"
    command("train", "build what is missing, train or resume, and evaluate")
    evaluate = command("eval", "evaluate methods on data sets", config=False, function="evaluate")
    evaluate.add_argument("--checkpoint", help=checkpoint)
    evaluate.add_argument("--methods", help="comma-separated; by default the config's method")
    evaluate.add_argument("--limit", type=int, help="questions from each data set")
    evaluate.add_argument("--output", required=True, help="a folder for results.json and episodes.jsonl")
    evaluate.add_argument("--format", choices=("text", "markdown", "json"), default="text")
    ask = command("ask", "show one episode as it unfolds", config=False)
    ask.add_argument("--checkpoint", help=checkpoint)
    ask.add_argument("question", nargs="?", help="without one, questions are read one to a line")
    serve = command("serve", "answer OpenAI's chat API, with the whole loop of searches", config=False)
    serve.add_argument("--checkpoint", help=checkpoint)
    serve.add_argument("--host", default="127.0.0.1", help="any but loopback needs a key in SRR1_API_KEY")
    serve.add_argument("--port", type=int, default=8000, help="by default 8000; 0 takes a free one")
    serve.add_argument("--name", default="srr1", help="the model's name in replies")
    serve.add_argument(
        "--queue", type=int, default=256, metavar="N", help="requests that may wait for a slot"
    )
    search = command("search", "print the passages that a query finds", config=False)
    search.add_argument("--checkpoint", help="search as this run does")
    search.add_argument("query")
    command("score", "print reward, EM and F1 for each saved episode", config=False).add_argument("file")
    command("index", "build the retriever's index from the corpus")
    command("prepare", "download the model and data and build the index, so that train runs offline")
    plan = command("plan", "show the device memory, host memory and disk that training needs")
    plan.add_argument("--target", help="such as a100-80gb:4, rtx4090 or v6e-8; by default this machine")
    plan.add_argument("--json", action="store_true", help="print JSON instead of tables")
    export = command("export", "write a folder that transformers loads", config=False)
    export.add_argument("--checkpoint", required=True, help=step)
    export.add_argument("--output", required=True, help="a new folder")
    export.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    export.add_argument("--adapter", action="store_true", help="write only the adapters, as a PEFT folder")
    compare = command("compare", "join evaluations into one table, with paired differences", config=None)
    compare.add_argument("folders", nargs="*", metavar="DIR", help="an evaluation's folder, or a workdir")
    together = "average these as seeds of one recipe; runs that differ only in `seed` need no flag"
    compare.add_argument("--seeds", nargs="+", action="append", default=[], metavar="DIR", help=together)
    compare.add_argument("--format", choices=("text", "markdown", "json"), default="text")
    report = command("report", "write one HTML page with curves, results and episodes", config=None)
    report.add_argument("folders", nargs="+", metavar="WORKDIR", help="or an evaluation's folder")
    report.add_argument("--output", metavar="FILE", help="by default report.html in the first workdir")
    shown = report.add_mutually_exclusive_group()
    shown.add_argument(
        "--episodes", type=int, metavar="N", help="show the whole groups that fit in this many"
    )
    private = "leave out every question, passage, answer and path"
    shown.add_argument("--no-episodes", dest="episodes", action="store_const", const=0, help=private)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    words, overrides, remaining = [], {}, iter(argv)
    for word in remaining:
        if word == "--":
            words += [word, *remaining]
        elif word.startswith(OVERRIDE):
            key, equals, value = word.removeprefix(OVERRIDE).partition("=")
            if not equals and (value := next(remaining, "--")).startswith("--"):
                raise UserError(f"{word} needs a value, as in {word}=VALUE")
            overrides[key] = Flag(value)
        else:
            words.append(word)
    if words and words[0].startswith("--config"):
        words.insert(0, "train")
    args = build_parser().parse_args(words or ["--help"], argparse.Namespace(overrides=overrides))
    if overrides and "config" not in args:
        raise UserError(f"{args.function} reads saved results, so it takes no {OVERRIDE}* setting")
    return args
