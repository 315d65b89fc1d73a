"""`serve` under many clients against `eval`, on the same questions at temperature 0.

python benchmarks/serving.py runs/quickstart --questions 96
"""

import argparse
import json
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import urllib3

from srr1_jax import api
from srr1_jax.serving.server import Server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--questions", type=int, default=96, help="from the run's data.eval")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--alone", type=int, default=8, help="questions that are also asked one at a time")
    options = parser.parse_args()
    settings = {"eval.temperature": 0, "eval.limit": options.questions}
    pool = urllib3.PoolManager(maxsize=options.clients, retries=False)

    def ask(question: str) -> tuple[str, str]:
        body = {"messages": [{"role": "user", "content": question}]}
        message = pool.request("POST", f"{server.url}/chat/completions", json=body).json()["choices"][0][
            "message"
        ]
        return message["content"], message["reasoning_content"]

    with api.load(options.checkpoint, None, settings) as policy, closing(Server("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=server.run, args=(policy, "srr1", options.clients))).start()
        ask("Is it ready?")  # which waits for the compiling
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            policy.evaluate(folder)
            evaluating = time.perf_counter() - started
            episodes = list(map(json.loads, Path(folder, "episodes.jsonl").read_text().splitlines()))
        questions = [episode["question"] for episode in episodes]
        with ThreadPoolExecutor(options.clients) as clients:
            started = time.perf_counter()
            replies = list(clients.map(ask, questions))
            serving = time.perf_counter() - started
        alone = list(map(ask, questions[: options.alone]))
        server.stop()
        thread.join()
    figures = {
        "questions": len(questions),
        "eval_s": round(evaluating, 1),
        "serve_s": round(serving, 1),
        "share_of_evals_throughput": round(evaluating / serving, 2),
        "answers_as_in_eval": sum(r[0] == e["prediction"] for r, e in zip(replies, episodes, strict=True)),
        "replies_as_alone": sum(one == other for one, other in zip(alone, replies, strict=False)),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
