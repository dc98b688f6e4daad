"""An Inspect task that starts a service, lets an agent work, ends everything else, and scores.

    python examples/inspect_task.py                        # with a scripted model
    inspect eval examples/inspect_task.py --model NAME     # with a real one

The scripted agent does its job, and leaves a loop behind that keeps changing the result.
"""

import tempfile

from inspect_ai import Task, eval, task
from inspect_ai.agent import react
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

from sandbox.adapters.inspect_ai import end_agent, start_service

# It takes any free port: under Landlock, samples share the host's ports.
SERVER = """
import http.server, pathlib
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
pathlib.Path("url").write_text(f"http://127.0.0.1:{server.server_port}/")
print("ready", flush=True)
server.serve_forever()
"""
FETCH = "import urllib.request as u; print(u.urlopen(open('url').read()).read().decode(), end='')"


@solver
def web_server() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        server = await start_service(["python3", "-c", SERVER], capture_output=True)
        await anext(server.lines_async())
        return state

    return solve


@scorer(metrics=[accuracy()])
def front_page() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        cleanup = await end_agent()  # from here on, only the server runs
        page = await sandbox().exec(["python3", "-I", "-c", FETCH], timeout=30)
        return Score(
            value=CORRECT if target.text in page.stdout else INCORRECT,
            explanation=f"ended {cleanup.ended_count} of the agent's processes",
        )

    return score


@task
def greeting() -> Task:
    return Task(
        dataset=[Sample("A web server serves this folder. Make it say hello.", target="hello")],
        setup=web_server(),
        solver=react(tools=[bash(timeout=60)]),
        scorer=front_page(),
        sandbox="sandbox",
    )


def main() -> None:
    work = "echo hello >index.html; (for n in $(seq 50); do date >>index.html; sleep 1; done &)"
    script = [
        ModelOutput.for_tool_call("script", "bash", {"command": work}),
        ModelOutput.for_tool_call("script", "submit", {"answer": "done"}),
    ]
    for output in script:
        output.usage = ModelUsage()
    with tempfile.TemporaryDirectory() as logs:
        model = get_model("mockllm/model", custom_outputs=script)
        (log,) = eval(greeting(), model, log_dir=logs, display="plain")
        for sample in log.samples or ():
            for score in (sample.scores or {}).values():
                print(f"score {score.value}: {score.explanation}")


if __name__ == "__main__":
    main()
