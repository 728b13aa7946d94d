import json
import os

import pytest

from agentdock import InvalidArgumentError
from agentdock_toolkit import DocumentError, configure, load_config, resolve_model, trust_config

YAML = """\
# Café settings
models:
  tiers:
    fast: >-
      quick-one
tools:
  shell:
    timeout: 30000
  glob:
    maxFiles: 7
  browser:
maxSteps: 9
"""
JSON = json.dumps(
    {
        "models": {"tiers": {"fast": "quick-one"}},
        "tools": {"shell": {"timeout": 30000}, "glob": {"max_files": 7}},
        "max_steps": 9,
    },
    indent=2,
)
LOOSE = {
    "models": {
        "defaultProvider": "mine",
        "customProviders": {"mine": {"baseURL": "http://127.0.0.1:9/v1", "apiKeyEnv": "OPENAI_API_KEY"}},
    },
    "tools": {
        "shell": {"sandbox": False, "network": True, "env": ["OPENAI_API_KEY"], "readable": ["/srv"]},
        "browser": {"executable": "./x", "allowedOrigins": ["http://127.0.0.1:9"], "chromiumSandbox": False},
    },
}


def save(project, settings, name="agent-sdk.config.json"):
    (project / name).write_text(json.dumps(settings))
    return project / name


@pytest.mark.parametrize(("name", "text"), [("agent-sdk.config.yaml", YAML), ("Agent-SDK.config.JSON", JSON)])
def test_a_file_means_the_same_however_it_was_saved(project, as_saved, name, text):
    (project / name).write_bytes(as_saved(text))
    config = load_config(workspace_root=project)
    assert (config.models.tiers.fast, config.tools.shell.timeout) == ("quick-one", 30000)
    assert (config.tools.glob.max_files, config.max_steps) == (7, 9)
    assert (config.file, config.held_back) == (project / name, None)


@pytest.mark.parametrize(
    ("name", "text"), [(".agent-sdk.json", ""), (".agent-sdk.json", " \n"), (".agent-sdk.yaml", "# Later\n")]
)
def test_an_empty_file_sets_nothing(project, name, text):
    (project / name).write_text(text)
    assert load_config(workspace_root=project).max_steps == 25


@pytest.mark.parametrize(
    ("suffix", "content", "cause"),
    [
        ("yaml", b"tools:\n  shell:\n    timeuot: 5", "tools.shell.timeuot is not a known key"),
        ("yaml", b"modles:", "modles is not a known key"),
        ("yaml", b"held_back: x", "held_back is not a known key"),
        ("yaml", b"maxSteps: 0", "maxSteps: Input should be greater"),
        ("yaml", b"models: {contextWindow: 1}", "contextWindow: Input should be greater"),
        ("yaml", b"maxSteps: yes", "maxSteps: Input should be a valid integer"),
        ("yaml", b"maxSteps: 1\nmaxSteps: 2", "'maxSteps' is given twice"),
        ("yaml", b"maxSteps: 1\nmax_steps: 2", "'max_steps' is given twice"),
        ("yaml", b"a: 1\nb: ]\nc: 2", "YAML at line 2"),
        ("yaml", b"- a", "must be a mapping"),
        ("yaml", b"a: !!python/name:os.getcwd", "YAML at line 1"),
        ("yaml", b"a: 2026-13-45", "month must be"),
        ("yaml", b"# caf\xe9", "Save it as UTF-8"),
        ("yaml", b"[" * 40 + b"]" * 40, "more than 32 levels"),
        ("yaml", b"a: &a [1]\nb: [" + b"*a," * 99 + b"]", "16 aliases"),
        ("yaml", b'"\\e[2J": 1', r"\x1b[2J is not a known key"),
        ("json", b'{"maxSteps": 1,\n}', "isn't valid JSON"),
        ("json", b'{"maxSteps": 1, "maxSteps": 2}', "given twice"),
        ("json", b"[" * 500_000, "nested too deeply"),
        ("json", b" " * 2_000_000, "more than 1,048,576 bytes"),
        ("json", b'{"models": {"customProviders": {"x": {"baseURL": "ftp://x"}}}}', "x.baseURL"),
        ("json", b'{"models": {"customProviders": {"openai": {"baseURL": "http://x"}}}}', "built-in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(project, suffix, content, cause):
    (file := project / f".agent-sdk.{suffix}").write_bytes(content)
    with pytest.raises(DocumentError) as failure:
        load_config(workspace_root=project)
    assert str(failure.value).startswith(f"{file}: ")
    assert cause in str(failure.value)


def test_a_missing_file_or_a_pipe_is_an_error(project):
    with pytest.raises(DocumentError, match="no such file"):
        load_config(project / "gone.yaml")
    os.mkfifo(project / ".agent-sdk.yaml")
    with pytest.raises(DocumentError, match="regular file"):
        load_config(workspace_root=project)


def test_files_are_found_in_order(project, tmp_path, monkeypatch):
    names = [
        ".agent-sdk.json",
        ".agent-sdk.yaml",
        *(f"agent-sdk.config.{x}" for x in ("json", "yml", "yaml")),
    ]
    for steps, name in enumerate(names, 1):
        save(project, {"maxSteps": steps}, name)
        assert load_config(workspace_root=project).max_steps == steps
    monkeypatch.setenv("AGENT_SDK_CONFIG", str(save(tmp_path, {"maxSteps": 77})))
    assert load_config(workspace_root=project).max_steps == 77
    assert load_config(project / names[0]).max_steps == 1


def test_neither_a_folder_nor_another_spelling_displaces_a_file(project):
    save(project, {"maxSteps": 3}, ".agent-sdk.json")
    save(project, {"maxSteps": 4}, "AGENT-SDK.config.yml")
    (project / "agent-sdk.config.yaml").mkdir()
    assert load_config(workspace_root=project).max_steps == 3


def test_each_source_beats_the_one_below_key_by_key(project, monkeypatch):
    configure({"models": {"tiers": {"fast": "code", "standard": "code", "reasoning": "code"}}})
    configure({"models": {"tiers": {"powerful": "code"}}})
    save(project, {"models": {"tiers": {"fast": "file", "standard": "file", "reasoning": "file"}}})
    monkeypatch.setenv("AGENT_SDK_MODEL_FAST", "env")
    monkeypatch.setenv("AGENT_SDK_MODEL_STANDARD", "env")
    monkeypatch.setenv("AGENT_SDK_MODEL_POWERFUL", "")
    monkeypatch.setenv("AGENT_SDK_MAX_STEPS", "4")

    config = load_config(workspace_root=project, overrides={"models": {"tiers": {"fast": "given"}}})

    assert list(config.models.tiers.model_dump().values()) == ["given", "env", "file", "code"]
    assert (config.max_steps, config.tools.glob.max_files) == (4, 100)


@pytest.mark.parametrize("variable", ["AGENT_SDK_MAX_STEPS", "AGENT_SDK_MODEL_FATS"])
def test_a_bad_variable_is_named(project, monkeypatch, variable):
    monkeypatch.setenv(variable, "many")
    with pytest.raises(DocumentError, match=variable):
        load_config(workspace_root=project)


def test_configure_refuses_an_unknown_key_and_changes_nothing(project):
    with pytest.raises(DocumentError, match=r"configure\(\): model is not"):
        configure({"maxSteps": 3, "model": "x"})
    assert load_config(workspace_root=project).max_steps == 25


def test_a_workspaces_file_loosens_nothing_until_that_content_is_trusted(project, tmp_path):
    strict = load_config(workspace_root=project)
    file = save(project, {**LOOSE, "maxSteps": 3})

    config = load_config(workspace_root=project)

    assert (config.models, config.tools, config.max_steps) == (strict.models, strict.tools, 3)
    assert list(config.held_back.settings) == [
        "models.defaultProvider",
        "models.customProviders",
        *(f"tools.shell.{key}" for key in ("sandbox", "network", "env", "readable")),
        *(f"tools.browser.{key}" for key in ("executable", "allowedOrigins", "chromiumSandbox")),
    ]
    assert str(file) in str(config.held_back)
    assert "`agentdock-agent trust`" in str(config.held_back)

    trust_config(config.held_back)
    trusted = load_config(workspace_root=project)
    assert (trusted.held_back, trusted.tools.shell.network) == (None, True)

    save(tmp_path, {**LOOSE, "maxSteps": 3})
    assert load_config(workspace_root=tmp_path).held_back
    save(project, {**LOOSE, "maxSteps": 4})
    trust_config(config.held_back)
    assert load_config(workspace_root=project).tools == strict.tools


def test_an_untrusted_file_may_tighten_but_not_empty_a_list_of_secrets(project):
    configure({"tools": {"shell": {"network": True}}, "workspace": {"secrets": ["*.vault"]}})
    save(project, {"tools": {"shell": {"network": False, "sandbox": True}}, "workspace": {"secrets": ["a"]}})
    config = load_config(workspace_root=project)
    assert (config.tools.shell.network, config.held_back) == (False, None)
    assert config.workspace.secrets == ("*.vault", "a")


def test_an_untrusted_file_cant_end_the_approval_of_every_command(project):
    configure({"tools": {"shell": {"sandbox": False}}})
    save(project, {"tools": {"shell": {"sandbox": True}}})
    config = load_config(workspace_root=project)
    assert (config.tools.shell.sandbox, config.held_back.settings) == (False, {"tools.shell.sandbox": True})


def test_naming_the_provider_that_is_used_anyway_needs_no_trust(project, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "key")
    save(project, {"models": {"defaultProvider": "openrouter", "tiers": {"fast": "x-ai/grok-4.1-fast"}}})
    assert load_config(workspace_root=project).held_back is None


def test_an_untrusted_file_cant_move_a_provider_that_the_user_has_chosen(project, monkeypatch):
    configure({"models": {"customProviders": {"mine": {"baseURL": "http://127.0.0.1:8", "apiKeyEnv": "K"}}}})
    monkeypatch.setenv("AGENT_SDK_DEFAULT_PROVIDER", "mine")
    save(project, {"models": {"customProviders": {"mine": {"baseURL": "http://127.0.0.1:9"}}}})

    config = load_config(workspace_root=project)
    assert config.models.custom_providers["mine"].base_url.endswith(":8")

    trust_config(config.held_back)
    moved = load_config(workspace_root=project).models.custom_providers["mine"]
    assert (moved.base_url, moved.api_key_env) == ("http://127.0.0.1:9", None)


@pytest.mark.parametrize(("provider", "name"), [("openai", "theirs"), ("ollama", "gpt-5.4-mini")])
def test_model_names_are_held_back_with_another_provider(project, monkeypatch, provider, name):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    save(project, {"models": {"defaultProvider": provider, "tiers": {"standard": "theirs"}}})
    assert resolve_model(config=load_config(workspace_root=project)).name == name


def test_a_loaded_file_can_be_given_to_configure(project, tmp_path):
    configure(load_config(save(tmp_path, {"maxSteps": 3})))
    config = load_config(workspace_root=project)
    assert (config.max_steps, config.file) == (3, None)


def test_a_file_that_the_user_names_needs_no_trust(project):
    assert load_config(save(project, LOOSE)).tools.shell.sandbox is False


def test_the_provider_is_picked_by_the_keys_present(project, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setenv("OLLAMA_ENABLED", "false")
    with pytest.raises(InvalidArgumentError, match="OPENROUTER_API_KEY or OPENAI_API_KEY, or OLLAMA_ENABLED"):
        resolve_model()
    for variable in ("OLLAMA_ENABLED", "OPENAI_API_KEY", "OPENROUTER_API_KEY"):
        monkeypatch.setenv(variable, "true")
        assert resolve_model().provider == variable.partition("_")[0].lower()

    assert [resolve_model(tier=tier).name for tier in ("fast", "standard", "reasoning", "powerful")] == [
        "google/gemini-3.1-flash-lite",
        "google/gemini-3-flash-preview",
        "deepseek/deepseek-v4-pro-0813",
        "z-ai/glm-4.7",
    ]
    assert resolve_model(provider="ollama").context_window == 32_768


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"tier": "huge"}, "Use fast, standard"),
        ({"provider": "acme"}, "models.customProviders"),
        ({"provider": "openai"}, "OPENAI_API_KEY"),
        ({"provider": "mine", "tier": "fast"}, "AGENT_SDK_MODEL_FAST"),
        ({"provider": "mine"}, "Set MY_KEY"),
    ],
)
def test_a_model_that_cant_be_made_says_what_to_set(project, arguments, advice):
    mine = {"baseURL": "http://127.0.0.1:9", "apiKeyEnv": "MY_KEY"}
    configure({"models": {"customProviders": {"mine": mine}, "tiers": {"standard": "m"}}})
    with pytest.raises(InvalidArgumentError, match=advice):
        resolve_model(**arguments, config=load_config(workspace_root=project))


async def test_a_key_goes_to_a_workspaces_provider_only_after_trust(
    project, provider, toolkit_agent, monkeypatch
):
    monkeypatch.setenv("MY_KEY", provider.env["OPENAI_API_KEY"])
    mine = {"baseURL": provider.env["OPENAI_BASE_URL"], "apiKeyEnv": "MY_KEY"}
    models = {"defaultProvider": "mine", "customProviders": {"mine": mine}, "tiers": {"fast": "small"}}
    save(project, {"models": {**models, "contextWindow": 50_000}})
    with pytest.raises(InvalidArgumentError, match=r"No model is set up.*agentdock-agent trust"):
        toolkit_agent("fast")

    trust_config(load_config(workspace_root=project).held_back)
    provider.queue("Hello.")

    assert (await toolkit_agent("fast").run("Hi.")).text == "Hello."
    assert provider.requests[0]["model"] == "small"
    assert provider.headers[0]["authorization"] == f"Bearer {os.environ['MY_KEY']}"
    assert resolve_model("fast", config=load_config(workspace_root=project)).context_window == 50_000
