"""`sandbox image build` and `sandbox.build_image`."""

import gzip
import importlib.util
import socket
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox.errors import PolicyError
from sandbox.features.images.references import parse
from sandbox.features.images.words import Ignored, expand
from support import images
from support.image_store import (
    image_user,
    inside,
    listed,
    pull,
    refusal,
    state_of,
    stored,
    succeed,
    write_files,
)
from support.images import entry, link, tar_of


@pytest.fixture
def cli(user_cli):
    cli = image_user(user_cli)
    if not importlib.util.find_spec("dockerfile"):  # importing it would start Go's threads here
        pytest.skip("needs dockerfile")
    pull(cli, "--tag", "base", images.tiny(cli.folder / "base"))
    (cli.folder / "context").mkdir()
    cli.context = cli.folder / "context"
    return cli


def build(cli, text, *options, files=()):
    write_files(cli.context, {"Dockerfile": text, **dict(files)})
    done = succeed(cli, "image", "build", *options, "context")
    done.id = done.out.strip()
    return done


def refused(cli, text, *options):
    write_files(cli.context, {"Dockerfile": text})
    return refusal(cli, "build", *options, "context")


def test_variables_users_and_folders(cli):
    text = """
ARG FROM=missing OUTER=outer
FROM $FROM
ARG OUTER WHO=someone UNSET
ENV A="a b" B=${UNSET:-fallback} PATH=/opt:$PATH
ENV OLD style  of $A
LABEL a=b
EXPOSE 80
USER $WHO
WORKDIR /srv
WORKDIR app
RUN echo "$OUTER $(id -un) $PWD ${CALLERS-unseen}" > made
SHELL ["env", "VIA=shell", "sh", "-c"]
RUN echo $VIA >> made; sleep 50 &
RUN ["sh", "-c", "echo ${VIA-exec} >> made"]
CMD ["true"]
"""
    cli.env["CALLERS"] = "seen"
    build(cli, text, "--build-arg", "FROM=base", "--tag", "task")
    found = inside(cli, "task", 'cat made; echo "$A|$B|$OLD|${WHO-gone}|${PATH%%:*}|$(id -u)"')
    made = "outer someone /srv/app unseen\nshell\nexec\n"
    assert found == made + "a b|fallback|style  of a b|gone|/opt|1000\n"


@pytest.mark.slow
def test_heredocs_with_a_bom_and_crlf(cli):
    text = """FROM base
ENV A=a
RUN <<EOF
echo one $A > /out
echo two >> /out
EOF
RUN cat <<-'X' >> /out && cat <<Y >> /out
\tthree $A
\tX
four $A
Y
RUN <<EOF
#!/bin/awk -f
BEGIN { print "five" >> "/out" }
EOF
COPY <<six <<"seven" /texts/
"six" $A
six
seven $A
seven
"""
    built = build(cli, "\ufeff" + text.replace("\n", "\r\n"))
    lines = inside(cli, built.id, "cat /out /texts/six /texts/seven").splitlines()
    assert lines == ["one a", "two", "three $A", "four a", "five", '"six" a', "seven $A"]


@pytest.mark.slow
def test_where_copy_and_add_put_files(cli):
    text = """FROM base
WORKDIR /t
COPY a.txt renamed
COPY a.txt /t
COPY *.txt none-*.md globbed/
COPY --chown=someone:staff --chmod=750 dir owned/deep
COPY ["with space", "./"]
COPY . all
ADD pack.tgz unpacked
COPY pack.tgz packed
"""
    archive = tar_of(entry("../in", uid=7), link("twin", "../in", hard=True))
    files = dict.fromkeys(("a.txt", ".b.txt", "secret.txt", "with space", "dir/sub/c"), "")
    files |= {"logs/x": "", "logs/keep": "", "dir/d.pyc": "", "pack.tgz": gzip.compress(archive)}
    files[".dockerignore"] = "# note\nsecret.txt\n/logs/\n!logs/keep\n**/*.pyc\n.dockerignore\nD*\n"
    built = build(cli, text, files=files)
    assert inside(cli, built.id, "find . -type f | cut -c3- | sort").splitlines() == [
        *("a.txt", "all/.b.txt", "all/a.txt", "all/dir/sub/c", "all/logs/keep", "all/pack.tgz"),
        *("all/with space", "globbed/.b.txt", "globbed/a.txt", "owned/deep/sub/c", "packed"),
        *("renamed", "unpacked/in", "unpacked/twin", "with space"),
    ]
    facts = inside(cli, built.id, "stat -c '%u:%g %a' a.txt owned owned/deep/sub/c unpacked/twin")
    assert facts == "0:0 644\n1000:50 755\n1000:50 750\n7:0 644\n"
    assert ".dockerignore" in refused(cli, "FROM base\nCOPY secret.txt /")


@pytest.mark.slow
def test_no_link_leads_out_of_the_context_or_the_image(cli):
    victim = write_files(cli.folder / "victim", {"secret": "the host's"})
    victim.chmod(0o777)
    (cli.context / "absolute").symlink_to(victim)
    (cli.context / "relative").symlink_to("../victim")
    (cli.context / "near").symlink_to("/own")
    before = state_of(victim)
    for source in ("absolute/secret", "relative/secret", "../victim/secret"):
        assert "is not in the context" in refused(cli, f"FROM base\nCOPY {source} /")
    text = f"FROM base AS first\nRUN ln -s {victim} /out\nCOPY near /out/\nCOPY . /all\n"
    built = build(cli, text, files={"own": "ours"})
    assert inside(cli, built.id, f"cat {victim}/*; readlink /all/relative") == "ours../victim\n"
    text += "FROM base\nCOPY --from=first /out/secret /"
    assert "is not in the image" in refused(cli, text)
    assert "cannot name a path" in refused(cli, f"FROM base\nCOPY --from=dir:{victim} / /")
    assert state_of(victim) == before


@pytest.mark.slow
def test_stages(cli):
    text = """FROM base AS Maker
RUN mkdir /made && echo tool > /made/tool && chown -R 7 /made && rm /etc/group
RUN ln /made/tool /made/twin
FROM base AS unused
RUN false
FROM maker AS further
RUN test ! -e /etc/group && echo more >> /made/tool
FROM scratch
COPY --from=base /bin /bin
COPY --from=0 /made/tool /first
COPY --from=further /made /second
"""
    found = inside(cli, build(cli, text).id, "cat /first /second/tool; stat -c %u /first")
    assert found == "tool\ntool\nmore\n7\n"
    text += "COPY --from=maker /made /third"
    assert inside(cli, build(cli, text).id, "stat -c %h /third/twin") == "2\n"
    assert inside(cli, build(cli, text, "--target", "maker").id, "cat /made/tool") == "tool\n"


@pytest.mark.slow
def test_a_step_is_taken_again_only_if_what_goes_into_it_has_changed(cli):
    text = "FROM base\nRUN echo first\nCOPY file /\nARG A\nRUN cp /file /copy$A"

    def taken(*options, content="one"):
        done = build(cli, text, *options, files={"file": content})
        steps = [line for line in done.said if line.startswith(("sandbox: RUN", "sandbox: COPY"))]
        return done.id, [not line.endswith("(cached)") for line in steps]

    first, steps = taken()
    assert steps == [True, True, True]
    assert taken() == (first, [False, False, False])
    assert taken("--build-arg", "A=1")[1] == [False, False, True]
    changed, steps = taken(content="two")
    assert steps == [False, True, True]
    assert inside(cli, changed, "cat /copy") == "two"
    assert taken("--no-cache")[1] == [True, True, True]
    succeed(cli, "image", "rm", "--unnamed")
    assert len(listed(cli, "--all")) == len(stored(cli, "layers")) == 1


@pytest.mark.slow
def test_a_step_has_the_network_that_it_is_given(cli):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        knock = f"nc 127.0.0.1 {port} -e true"
        text, offline = f"FROM base\nRUN {knock}", f"FROM base\nRUN --network=none {knock}"
        assert "RUN failed" in refused(cli, text)
        assert "RUN failed" in refused(cli, text, "--net", "none")
        assert "RUN failed" in refused(cli, offline, "--net", "host")
        build(cli, text, "--net", "host")
        build(cli, text, "--no-cache", "--allow-host", f"localhost:{port}")
    assert "line 2: RUN failed" in refused(cli, "FROM base\nRUN sleep 50", "--timeout", "0.5")


@pytest.mark.slow
def test_the_library_builds_and_says_why_it_could_not(cli):
    text = "FROM base\nARG A\nRUN echo built > /file; echo the cause >&2; exit $A"
    write_files(cli.context, {"other": text})
    program = """import sandbox
image = sandbox.build_image("context", "context/other", build_args={"A": "0"}, net="none")
print(sandbox.run(["cat", "/file"], image=image, capture_output=True).stdout)
try: sandbox.build_image("context", "context/other", build_args={"A": "3"})
except sandbox.PolicyError as error: print(error)"""
    done = cli.python(program)
    assert done.out.startswith("b'built\\n'\n"), done.err
    assert "line 3: RUN failed: exit code 3\n  the cause" in done.out


@pytest.mark.slow
def test_a_step_that_cannot_start_names_its_line(cli):
    said = refused(cli, "FROM base\nUSER stranger\nRUN true")
    assert "line 3: RUN" in said and "stranger" in said
    assert "line 2: RUN" in refused(cli, 'FROM base\nRUN ["missing"]')
    assert "line 2: 'stranger' is not" in refused(cli, "FROM base\nCOPY --chown=stranger . /a")


@pytest.mark.slow
def test_what_is_not_supported_is_refused_before_anything_runs(cli):
    for line, words in {
        "ONBUILD RUN true": "ONBUILD is not",
        "FETCH x": "FETCH is not",
        "RUN --mount=type=secret,id=a true": "RUN --mount is not",
        "RUN --network=host true": "--network=host is not",
        "ADD https://example.com/a /": "ADD from an address",
        "COPY --parents a /": "COPY --parents is not",
        "COPY --from=1 a /": "--from=1 must name an earlier stage",
        "ENV A=${B#x}": "'${B#x}' is not a supported",
        "FROM --platform=linux/s390x base": "it is for 'linux/s390x'",
    }.items():
        said = refused(cli, f"FROM base\nRUN echo ran\n{line}")
        assert words in said and "line 3: " in said and "ran" not in said.split()
    assert "UTF-16" in refused(cli, "FROM base".encode("utf-16"))


PIECES = ["a", "$A", "${A}", "$E", "\\$", "\\ ", "'$A \"'", '"\' $A\\" \\a"', "-"]
WORDS = st.recursive(
    st.sampled_from(PIECES),
    lambda inner: st.builds("{}{}".format, inner, inner)
    | st.builds(
        "${{{}{}{}}}".format,
        st.sampled_from("AEU"),
        st.sampled_from([":-", "-", ":+", "+"]),
        inner,
    ),
    max_leaves=6,
)


@given(WORDS)
def test_words_expand_as_in_a_shell(word):
    variables = {"A": "x $y", "E": ""}
    shells = subprocess.check_output(["/bin/sh", "-c", f'v={word}; printf %s "$v"'], env=variables)
    assert expand(word, variables) == shells.decode()


@given(st.text("${}:-+?'\"\\aA/*![]^.@\n", max_size=12))
def test_any_text_is_understood_or_refused(text):
    for attempt in (lambda: expand(text, {}), lambda: text in Ignored(text), lambda: parse(text)):
        try:
            assert isinstance(attempt(), str | bool | tuple)
        except PolicyError as error:
            assert str(error).isprintable()


@pytest.mark.parametrize(
    ("ref", "name"),
    [
        ("debian", "docker.io/library/debian:latest"),
        ("team/a.b__c:1.0", "docker.io/team/a.b__c:1.0"),
        ("index.docker.io/debian:12", "docker.io/library/debian:12"),
        ("localhost/a", "localhost/a:latest"),
        ("host:5000/a/b", "host:5000/a/b:latest"),
        (f"ghcr.io/a:1@sha256:{'0' * 64}", f"ghcr.io/a@sha256:{'0' * 64}"),
    ],
)
def test_names_are_completed_as_docker_does(ref, name):
    assert str(parse(ref)) == name


@pytest.mark.slow
def test_a_build_that_is_refused_says_what_to_do(cli):
    assert "with --file" in refusal(cli, "build")
    write_files(cli.folder, {"Dockerfile": "FROM scratch AS base\n"})
    assert "it names 'base'" in refusal(cli, "build", "--target", "bsae")
    assert "cannot be a tag; give a lower-case" in refusal(cli, "build", "--tag", "Task")
    write_files(cli.folder, {"Dockerfile": "FROM scratch\nRUN --mount=type=cache,target=/c x\n"})
    assert "build with Docker" in refusal(cli, "build")


@pytest.mark.slow
def test_a_step_that_is_given_something_is_not_taken_from_the_cache(cli):
    write_files(cli.context, {"Dockerfile": "FROM base\nRUN echo $A >/file"})
    program = """import sandbox
for options in ({"env": ["A=1"]}, {"env": ["A=2"]}, {}):
    print(sandbox.build_image("context", **options))"""
    found = [inside(cli, image, "cat /file") for image in cli.python(program).out.split()]
    assert found == ["1\n", "2\n", "\n"]
