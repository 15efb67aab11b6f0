# The API reference, for `make docs`. It reads the sources and imports nothing.
site_name: paddle_moe
docs_dir: docs/api
site_dir: build/docs
use_directory_urls: false # So that it can be read from disk.
theme:
  name: readthedocs
  highlightjs: false
nav:
  - paddle_moe: index.md
  - paddle_moe.parallel: parallel.md
  - paddle_moe.ops: ops.md
  - paddle_moe.paddleformers: paddleformers.md
  - paddle_moe.fmoe: fmoe.md
  - paddle_moe.incubate: incubate.md
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_missing_types: false
            filters:
              - "!^_[^_]"
              - ^_(assign_pos|limit_by_capacity|number_count|prune_gate_by_capacity|random_routing)$
              # What the package's parts, and Paddle, call on the public classes.
              - "!^(arguments|came_from_outside|compute|dispatcher|expert_ids|follow_plan|layers)$"
              - "!^(move_selection_bias|placement|scale_aux_loss|sum_over_batches|totals|weights)$"
              - "!^(add_free_rows|addressed|is_traced|measured_load|place|set_measured_load|stacks)$"
              - "!^(extra_repr|is_one_operator|matrices|named_sublayers|set_adapters|warn_if_traced)$"
              - "!^(can_route_a_share|fp8_copies|own_dispatcher|route_share|takes_fp8)$"
