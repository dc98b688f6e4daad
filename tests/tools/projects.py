"""A small project for each tool. Each depends on a package, and its test prints PASSED."""

import json
import os
from typing import NamedTuple

from registries import MAVEN_REPOSITORY, WHEEL

PASSED = "the answer is 42"


class Project(NamedTuple):
    profile: str  # the one that opens its registry
    files: dict
    fetch: str  # gets the dependencies, from the network
    work: str  # builds and tests, with no need of the network after `fetch`
    built: str  # a pattern for what `work` leaves
    cache: str  # where `fetch` keeps the dependencies, beneath the home
    kept: str = ""  # what the user has left in the project, of all that git ignores


_PYTHON_TEST = """\
import unittest

import sample


class Answer(unittest.TestCase):
    def test_it(self):
        print("the answer is", sample.ANSWER)
"""

_NODE_FILES = {
    "package.json": json.dumps(
        {
            "name": "app",
            "version": "1.0.0",
            "scripts": {"build": "mkdir -p dist && cp app.js dist", "test": "node app.test.js"},
        }
    ),
    "app.js": "exports.answer = require('sample').answer\n",
    "app.test.js": """\
require('node:test')('answer', () => console.log('the answer is', require('./dist/app').answer))
""",
    ".gitignore": "node_modules\ndist\n",
}


def _uv():
    files = {
        "pyproject.toml": """\
[project]
name = "app"
version = "1.0"
requires-python = ">=3.9"

[build-system]
requires = ["uv_build"]
build-backend = "uv_build"
""",
        "src/app/__init__.py": "",
        "test_app.py": _PYTHON_TEST,
        ".gitignore": ".venv\ndist\n__pycache__\n",
    }
    work = "uv run python -m unittest; uv build"
    return Project("pypi", files, "uv add sample", work, "dist/*.whl", ".cache/uv")


def _pip():
    """pip asks the index at every install, so offline it has only what is installed, or wheels."""
    files = {"requirements.txt": "sample\n", "test_app.py": _PYTHON_TEST}
    files[".gitignore"] = ".venv\nbuild\n__pycache__\n"
    fetch = """
        python -m venv .venv; .venv/bin/pip install -r requirements.txt
        .venv/bin/pip download -d wheels sample
    """
    work = f"""
        .venv/bin/pip install -r requirements.txt; .venv/bin/python -m unittest
        python -m pip install --target build wheels/{WHEEL}
    """
    return Project("pypi", files, fetch, work, "build/sample.py", ".cache/pip", ".venv")


def _npm():
    work = "npm ci; npm run build; npm test"
    return Project("npm", _NODE_FILES, "npm install sample", work, "dist/app.js", ".npm/_cacache")


def _pnpm():
    work = "pnpm install --frozen-lockfile; pnpm build; pnpm test"
    store = ".local/share/pnpm/store/v10/files"
    return Project("npm", _NODE_FILES, "pnpm add sample", work, "dist/app.js", store)


def _cargo():
    files = {
        "Cargo.toml": '[package]\nname = "app"\nversion = "1.0.0"\nedition = "2021"\n',
        "src/main.rs": """\
fn main() {}

#[test]
fn answer() {
    println!("the answer is {}", sample::ANSWER);
}
""",
        ".gitignore": "target\n",
    }
    fetch, work = "cargo add sample; cargo fetch", "cargo build; cargo test -- --nocapture"
    return Project("cargo", files, fetch, work, "target/debug/app", ".cargo/registry")


def _go():
    files = {
        "go.mod": "module app\n\ngo 1.21\n",
        "main.go": """\
package main

import "example.com/sample"

func answer() int { return sample.Answer }

func main() {}
""",
        "main_test.go": """\
package main

import "testing"

func TestAnswer(t *testing.T) { t.Log("the answer is", answer()) }
""",
        ".gitignore": "app\n",
    }
    fetch = "GONOSUMDB=example.com go mod tidy"  # only the real database can sign a checksum
    return Project("go", files, fetch, "go build; go test -v -vet=off", "app", "go/pkg/mod")


def _maven():
    def plugin(name):
        versions = os.listdir(f"{MAVEN_REPOSITORY}/org/apache/maven/plugins/maven-{name}-plugin")
        newest = max(versions, key=lambda version: [int(part) for part in version.split(".")])
        return f"""<plugin>
            <artifactId>maven-{name}-plugin</artifactId><version>{newest}</version>
        </plugin>"""

    files = {
        "pom.xml": f"""\
<project>
    <modelVersion>4.0.0</modelVersion>
    <groupId>example</groupId><artifactId>app</artifactId><version>1</version>
    <properties>
        <maven.compiler.source>11</maven.compiler.source>
        <maven.compiler.target>11</maven.compiler.target>
    </properties>
    <dependencies><dependency>
        <groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version>
    </dependency></dependencies>
    <build><plugins>
        {"".join(map(plugin, ("resources", "compiler", "surefire", "jar")))}
    </plugins></build>
</project>
""",
        "src/main/java/App.java": "class App { static int answer() { return 42; } }\n",
        "src/test/java/AppTest.java": """\
public class AppTest {
    @org.junit.Test public void answer() throws Exception {
        java.io.File.createTempFile("answer", null).delete();
        System.out.println("the answer is " + App.answer());
    }
}
""",
        ".gitignore": "target\n",
    }
    build = "mvn --batch-mode --quiet package"
    return Project("maven", files, build, build, "target/app-1.jar", ".m2/repository")


def _make():
    hooks = {"repo": "https://github.com/example/hooks", "rev": "v1.0", "hooks": [{"id": "stamp"}]}
    files = {
        "Makefile": "test: app\n\t./app\n",
        "app.c": '#include <stdio.h>\nint main(void) { printf("the answer is %d\\n", 42); }\n',
        ".pre-commit-config.yaml": json.dumps({"repos": [hooks]}),
        ".gitignore": "app\n",
    }
    work = "make; pre-commit run --all-files"
    return Project("github", files, "pre-commit install-hooks", work, "app", ".cache/pre-commit")


PROJECTS = {
    "uv": _uv,
    "pip": _pip,
    "npm": _npm,
    "pnpm": _pnpm,
    "cargo": _cargo,
    "go": _go,
    "maven": _maven,
    "make": _make,
}
