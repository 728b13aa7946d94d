import pytest

from agentdock_toolkit import Skill, discover_skills, skill_tools
from agentdock_toolkit.workspace import Workspace

DEPLOY = """\
---
name: deploy
description: >
  Ships the café app:
  build, then release.
when_to_use: |
  After a merge.
  On request.
tags:
  - ops
  - 2026
license: MIT
allowed-tools:
---
# Deploying

---
Run the secret handshake.
"""


@pytest.fixture
def add(project):
    def add(folder, content, name="SKILL.md"):
        (file := project / folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return add


def found(project):
    skills, problems = discover_skills(Workspace(project))
    return [skill.name for skill in skills], problems


def test_a_skill_means_the_same_however_it_was_saved(project, add, as_saved):
    add("skills/ship", as_saved(DEPLOY), "skill.md")
    expected = Skill(
        name="deploy",
        description="Ships the café app: build, then release.",
        when_to_use="After a merge. On request.",
        tags=("ops", "2026"),
        path="skills/ship/skill.md",
        body="# Deploying\n\n---\nRun the secret handshake.",
    )
    assert discover_skills(Workspace(project)) == ([expected], [])


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Fix issue #12 style bugs", "Fix issue #12 style bugs"),
        ("#1 for releases", "#1 for releases"),
        ("Use when: releasing", "Use when: releasing"),
        ("\n  Fix issue\n  #12 first", "Fix issue #12 first"),
        ('"Done" means #1', '"Done" means #1'),
        ("[Draft] 1.10", "[Draft] 1.10"),
        ("1.10", "1.10"),
        ('"In quotes #1" # a comment', "In quotes #1"),
    ],
)
def test_a_description_is_read_whole(project, add, written, read):
    add("skills/a", f"---\ndescription: {written}\n# A comment\nwhen-to-use: {written}\nname: b\n---\nBody")
    [skill], _ = discover_skills(Workspace(project))
    assert (skill.description, skill.when_to_use, skill.name) == (read, read, "b")


def test_skills_are_found_in_the_four_folders_and_in_groups(project, add):
    for folder in (".claude/skills/a", ".cursor/skills/b", ".agents/skills/c", "skills/group/d", "docs/e"):
        add(folder, "# No frontmatter")
    add(".claude/skills/a/templates", "Part of a.")
    (project / "skills/linked").symlink_to("../.agents/skills/c")
    (project / "skills/loop").symlink_to(".")
    assert found(project) == (["a", "b", "c", "d"], [])


@pytest.mark.parametrize(
    ("head", "eligible"),
    [
        ("requires-binaries: [sh]\nrequires-env: SKILL_TOKEN", True),
        ("requires-binaries: sh ls", True),
        ("requires-binaries: sh, no-such-program", False),
        ("requires_binaries: [no-such-program]", False),
        ("requiresEnv: [SKILL_TOKEN, SKILL_OTHER]", False),
        ("disable-model-invocation: true", False),
    ],
)
def test_a_skill_is_offered_only_if_it_can_be_used(project, add, monkeypatch, head, eligible):
    monkeypatch.setenv("SKILL_TOKEN", "set")
    add("skills/a", f"---\n{head}\n---\nBody")
    assert found(project) == (["a"] * eligible, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no description and no instructions"),
        ("---\nname: a\nBody", "no closing ---"),
        ("---\ndescription: a\n  b\nname: a: b\n---\n", "YAML at line 4"),
        ("---\n- a\n---\nBody", "must be a mapping"),
        ("---\ntags: {a: b}\n---\nBody", "tags: "),
        ("---\nname: Deploy\n---\nAnother body", "already has the name"),
        (b"caf\xe9", "UTF-8"),
    ],
)
def test_a_broken_skill_is_named_and_skipped(project, add, content, cause):
    add(".claude/skills/ship", DEPLOY)
    file = add("skills/broken", content)
    names, (problem,) = found(project)
    assert (names, problem.startswith(f"{file}: "), cause in problem) == (["deploy"], True, True)


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("skills/a/SKILL.md", "../out/a/SKILL.md"),
        ("skills/a", "../out/a"),
        ("skills", "../out"),
        ("skills/a/SKILL.md", ".env"),
    ],
)
def test_a_skill_cant_be_a_link_to_the_outside_or_a_secret(project, add, link, target):
    add("../out/a", "Private")
    add(".", "TOKEN=1", ".env")
    (project / link).parent.mkdir(parents=True, exist_ok=True)
    (project / link).symlink_to((project / target).resolve())
    names, (problem,) = found(project)
    assert (names, link in problem) == ([], True)


async def test_search_ranks_skills_and_a_name_gives_the_body(project, add, ask):
    add("skills/ship", DEPLOY)
    add("skills/audit", "---\ndescription: Checks what was deployed.\n---\nLook.")
    add("skills/other", "Something else")
    tools = skill_tools(Workspace(project))

    async def names(query, **more):
        return [each["name"] for each in await ask(tools, "search_skills", query=query, **more)]

    assert await names("deploying") == ["deploy", "audit"]
    assert await names("deploying", limit=1) == await names("ops") == await names("merges") == ["deploy"]
    assert "handshake" not in str(await ask(tools, "search_skills", query="ops"))
    assert "handshake" in (await ask(tools, "search_skills", query="Deploy"))[0]["instructions"]
    assert await ask(tools, "search_skills", query="zebra") == "No skill matches."


async def test_the_prompt_lists_as_many_skills_as_fit_and_no_bodies(add, toolkit_agent):
    add(".claude/skills/ship", DEPLOY)
    add("skills/broken", "")
    for number in range(60):
        add(f"skills/s{number}", f"---\ndescription: {'long ' * 100}\n---\n")
    agent = toolkit_agent()

    prompt = agent.get_system_prompt()

    assert "- deploy: Ships the café app: build, then release.\n" in prompt
    assert "handshake" not in prompt
    assert prompt.endswith(f"[{60 - prompt.count(': long')} more are cut. Find them with search_skills.]")
    assert len(prompt) < 10_000
    assert ["skills/broken/SKILL.md" in notice for notice in agent.notices] == [True]
