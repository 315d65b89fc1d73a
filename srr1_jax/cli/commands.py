"""What each command does and prints. Imports are lazy, so that a light command starts at once."""

import json
import os
import shlex
import sys
from argparse import Namespace
from contextlib import closing, suppress

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from srr1_jax.config import load_config, split_list
from srr1_jax.errors import UserError
lazy from srr1_jax import api
lazy from srr1_jax.cli.episodes import episode_text, hits_text, plain, segment_text, typed_questions
lazy from srr1_jax.config.inputs import retriever_config
lazy from srr1_jax.data import read_questions
lazy from srr1_jax.data.solved import episode_files, read_solved
lazy from srr1_jax.episode import Episode
lazy from srr1_jax.evaluation.compare import find_groups, join_groups, remarks
lazy from srr1_jax.evaluation.of_run import results_table
lazy from srr1_jax.evaluation.score import score_file, scoring_config
lazy from srr1_jax.evaluation.tables import format_table
lazy from srr1_jax.model.jax_setup import hide_accelerators
lazy from srr1_jax.plan.budget import make_plan
lazy from srr1_jax.plan.text import format_plan
lazy from srr1_jax.report import write_report
lazy from srr1_jax.retrieval import build_index
lazy from srr1_jax.run.checkpoint import Checkpoint, Vanished
lazy from srr1_jax.run.coverage import coverage, is_worth_checking
lazy from srr1_jax.run.export import export as write_export
lazy from srr1_jax.run.inherited import checkpoint_config
lazy from srr1_jax.run.registry import Registry
lazy from srr1_jax.run.searching import open_alone
lazy from srr1_jax.run.stages import fetch, model_files, parts_of
lazy from srr1_jax.serving.server import Server
lazy from srr1_jax.system.extras import require
lazy from srr1_jax.system.hosts import is_leader
lazy from srr1_jax.system.interrupts import deferred_signals
lazy from srr1_jax.system.storage import is_remote, locate, read_lines


def train(args: Namespace) -> None:
    config = load_config(args.config, args.overrides)
    results = api.train(config)
    if not is_leader():
        return
    python = shlex.quote(min(sys.executable, os.path.relpath(sys.executable), key=len))
    program = f"{python} {shlex.quote(sys.argv[0])}" if sys.argv[0].endswith("run.py") else "srr1"
    workdir, question = shlex.quote(config.workdir), "Your question"
    exported = "exported" if is_remote(config.workdir) else f"{workdir}/exported"
    if results:
        best = max(
            read_lines(locate(config.workdir) / "eval" / "episodes.jsonl"), key=lambda line: line["reward"]
        )
        question = best["question"]
        print(f"\nThe evaluation's best-rewarded episode:\n\n{episode_text(best)}")
        print(f"\n{results_table(results)}")
    code = {"method": config.method, "retriever.backend": config.retriever.backend}
    trusted = "".join(f" --config.{key}={shlex.quote(name)}" for key, name in code.items() if ":" in name)
    data = "" if config.data.eval else " --config.data.eval=FILE"
    print(
        f"\nCurves and episodes are in {write_report(config.workdir)}\n\nWhat to run next:\n"
        f"  {program} ask --checkpoint {workdir}{trusted} {shlex.quote(question)}\n"
        f"  {program} eval --checkpoint {workdir}{trusted}{data} --limit 100 --output {workdir}/eval-100\n"
        f"  {program} serve --checkpoint {workdir}{trusted}\n"
        f"  {program} export --checkpoint {workdir} --output {exported}\n"
        f"To train further, repeat this run's command with a higher --config.train.steps."
    )


def evaluate(args: Namespace) -> None:
    flags = {"eval.methods": args.methods, "eval.limit": args.limit}
    args.overrides |= {key: value for key, value in flags.items() if value is not None}

    # A live run may delete its checkpoint while we start. It then has a newer one.
    for attempt in Retrying(
        retry=retry_if_exception_type(Vanished), stop=stop_after_attempt(3), reraise=True
    ):
        with attempt, _policy(args) as policy, deferred_signals():
            results = policy.evaluate(args.output)
    if is_leader():
        print(format_table(results["rows"], args.format, results["notes"]))


def ask(args: Namespace) -> None:
    with _policy(args) as policy:
        if args.question is not None:
            return _show_episode(policy, args.question)
        for question in typed_questions():
            _show_episode(policy, question)


def serve(args: Namespace) -> None:
    require("serve", "serve")
    if args.queue < 0:
        raise UserError("--queue must be at least 0")
    server = Server(args.host, args.port)
    with closing(server), _policy(args, patient=False) as policy, suppress(KeyboardInterrupt):
        server.run(policy, args.name, args.queue)


def search(args: Namespace) -> None:
    if args.checkpoint:
        config = checkpoint_config(Checkpoint.find(args.checkpoint), args.config, args.overrides)
    elif args.config or any(key.startswith(("retriever.", "data.")) for key in args.overrides):
        config = load_config(args.config, args.overrides)
    else:
        raise UserError("name what to search with --config.retriever.corpus, --config or --checkpoint")
    with closing(open_alone(config, Registry())) as retriever:
        (passages,) = retriever.search([args.query], config.retriever.top_k)
    print(hits_text(passages))


def score(args: Namespace) -> None:

    for scores in score_file(args.file, scoring_config(args.file, args.config, args.overrides)):
        print(json.dumps(scores))


def index(args: Namespace) -> None:

    config = load_config(args.config, args.overrides)
    if ":" in config.retriever.backend:
        raise UserError(
            f"{config.retriever.backend} is a retriever of your own, so there is no index to build"
        )
    print(build_index(retriever_config(config)))


def prepare(args: Namespace) -> None:

    config, read = load_config(args.config, args.overrides), {}
    for setting in (config.data.train, config.data.eval, config.data.validation, config.warm_start.data):
        for source in split_list(setting):
            if setting == config.warm_start.data and episode_files(source):
                print(f"{source}: {len(list(read_solved(source, config.warm_start.min_reward))):,} episodes")
            else:
                read[source] = read_questions(source, config.data.columns)
                print(f"{source}: {len(read[source]):,} questions")
    (files := model_files(config.model.path)).architecture(config.model)
    for part in parts_of(config.model.path):
        print(f"{part.path}: in {fetch(part)}")
    if config.retriever.is_indexed:
        with closing(open_alone(config, Registry())) as retriever:
            print(retriever.description)
            for source, questions in read.items() if is_worth_checking(config) else ():
                print(f"{source}: {coverage(questions, retriever, config, files.tokenizer)}")
    print("Ready: `train` now runs with HF_HUB_OFFLINE=1.")


def plan(args: Namespace) -> None:
    config = load_config(args.config, args.overrides)
    planned = make_plan(config, args.target)
    print(json.dumps(planned, indent=2) if args.json else format_plan(planned))


def export(args: Namespace) -> None:

    hide_accelerators()

    checkpoint = Checkpoint.find(args.checkpoint)
    config = checkpoint_config(checkpoint, args.config, args.overrides, imports=False)
    write_export(checkpoint, config, args.output, args.dtype, adapter=args.adapter)
    print(f"Exported {checkpoint.path} to {args.output}")


def compare(args: Namespace) -> None:

    rows, notes = join_groups(groups := find_groups(args.folders, args.seeds))
    print(
        format_table(rows, args.format, remarks([e for group in groups for e in group.members])), flush=True
    )
    for note in notes:
        print(f"srr1: warning: {note}", file=sys.stderr)


def report(args: Namespace) -> None:

    print(write_report(args.folders, args.output, episodes=args.episodes))


def _show_episode(policy: api.LoadedPolicy, question: str) -> None:
    shown = 0

    def watch(episode: Episode) -> None:
        nonlocal shown
        for segment in episode.segments[shown:]:
            print(segment_text(segment), flush=True)
        shown = len(episode.segments)

    (episode,) = policy.play([question], watch)
    answer = plain(policy.method.predict(episode)) or "(none)"
    print(f"\nAnswer: {answer}" + "  (a limit cut the episode off)" * episode.truncated, flush=True)


def _policy(args: Namespace, patient: bool = True) -> api.LoadedPolicy:
    if not (args.checkpoint or args.config or "model.path" in args.overrides):
        raise UserError("name a model with --checkpoint, --config or --config.model.path")

    return api.load(args.checkpoint, args.config, args.overrides, patient=patient)
