site_name: Agentdock
site_description: A Python runtime for tool-using agents in multi-tenant backends.
site_dir: .tools/site
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: black }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: black }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "!^model_config$"]
            group_by_category: false
            merge_init_into_class: true
            members_order: [__all__, source]
            preload_modules: [agentdock_checkpoint, agentdock_contracts, agentdock_models]
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            line_length: 76

nav:
  - Start: [index.md, install.md, troubleshooting.md, typescript-names.md]
  - The runtime:
      - models.md
      - providers.md
      - own-models.md
      - tools.md
      - runs.md
      - streaming.md
      - approvals.md
      - questions.md
      - background.md
      - middleware.md
      - sessions.md
      - conversations.md
      - storage.md
      - context.md
      - output-and-limits.md
      - child-agents.md
      - handoffs.md
      - graphs.md
      - mcp.md
      - blocking.md
      - testing.md
  - In production: [deployment.md, http-api.md, tracing.md, guarantees.md, performance.md]
  - The server:
      - server.md
      - server-deployment.md
      - server-queue.md
      - server-agents.md
      - server-store.md
      - server-crons-and-webhooks.md
      - server-differences.md
      - langgraph-saver.md
  - The toolkit:
      - toolkit.md
      - toolkit-tools.md
      - toolkit-safety.md
      - toolkit-configuration.md
      - toolkit-memory.md
      - toolkit-advanced.md
      - toolkit-evals.md
      - toolkit-terminal.md
  - The hub: [hub.md, hub-api.md, sdk.md]
  - API reference:
      - reference/runtime.md
      - reference/contracts.md
      - reference/models.md
      - reference/storage.md
      - reference/server.md
      - reference/toolkit.md
      - reference/hub.md
  - The project: [architecture.md, changelog.md]
