"""The command line: arguments in, one call out, and an exit status."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from srr1_jax.cli.arguments import parse
from srr1_jax.errors import Interrupted, UserError
from srr1_jax.system.huge_pages import restart_with_huge_pages
from srr1_jax.system.progress import escape_unprintable
lazy from srr1_jax.cli import commands


def launch() -> int:
    restart_with_huge_pages()
    gc.set_threshold(100_000)  # else searching the libraries' objects for cycles takes a second of each start
    return main(sys.argv[1:])


def main(argv: Sequence[str]) -> int:
    escape_unprintable()
    try:
        args = parse(argv)
        getattr(commands, args.function)(args)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (UserError, OSError) as error:
        print(f"srr1: {error}", file=sys.stderr)
        return 1
    except (Interrupted, KeyboardInterrupt) as stop:
        number = stop.args[0] if stop.args else signal.SIGINT
        print(f"srr1: {'stopped' if number else 'the time is up'}; the same command resumes", file=sys.stderr)
        return 128 + number if number else 0
    except Exception:
        if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            traceback.print_exc()
            os._exit(1)  # an orderly exit would wait for the other hosts, which are waiting for us
        raise
    return 0
