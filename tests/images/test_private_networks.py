"""Several sandboxes in images, on one private network."""

from support.grids import any_of
from support.image_runs import library, who  # noqa: F401

# ruff: noqa: F811

SERVING = """
        def serving(name, **keywords):
            box = Sandbox(image=IMAGE, hostname=name, **keywords)
            sh(box, "hostname >/tmp/index.html; httpd -p 80 -h /tmp")
            return box
        def ask(box, *names):
            print(*(sh(box, f"wget -qO- http://{name}/ 2>/dev/null || echo no") for name in names))
"""


@any_of("who")
def test_services_on_one_port_reach_each_other_by_name(who):
    assert library(
        who,
        SERVING
        + """
        with serving("web", net="none") as web, serving(["db", "alias"], join=web) as db:
            with serving("cache", join=db) as cache, serving("apart", net="none") as apart:
                for box in (web, db, cache, apart):
                    ask(box, "web", "db", "alias", "cache", "apart", "localhost")
                print(sh(db, "echo >>/etc/hosts")[-21:])
        """,
    ) == [
        "web db db cache no web",
        "web db db cache no db",
        "web db db cache no cache",
        "no no no no apart apart",
        "Read-only file system",
    ]


@any_of("who")
def test_the_network_outlasts_its_first_member_and_names_follow_a_restart(who):
    assert library(
        who,
        SERVING
        + """
        with serving("web", net="none") as web, serving("db", join=web) as db:
            serving("cache", join=web).close()
            web.close()
            with serving("other", join=db), serving("cache", join=db):
                ask(db, "cache", "other")
        print(db.result.network["denied"])
        """,
    ) == ["cache other", "[]"]


@any_of("who")
def test_a_member_does_not_answer_for_the_addresses_of_its_gateway(who):
    """The setting is read, as no user inside can send the packet that would show it."""
    assert library(
        who,
        """
        with Sandbox(image=IMAGE, hostname="a", allow_host="a.invalid") as first:
            with Sandbox(image=IMAGE, join=first) as second:
                for box in (first, second):
                    print(sh(box, "cat /proc/sys/net/ipv4/conf/eth0/arp_ignore"))
        """,
    ) == ["1", "1"]


@any_of("who")
def test_a_sandbox_on_the_hosts_network_cannot_be_joined(who):
    (said,) = library(
        who,
        """
        with Sandbox(image=IMAGE, hostname="web") as web:
            try:
                Sandbox(image=IMAGE, join=web)
            except sandbox.PolicyError as error:
                print(error)
        """,
    )
    assert "that sandbox has no private network" in said
