site_name: dacli
site_dir: build/site
use_directory_urls: false # So that the site also works from disk, without a server.
exclude_docs: /tools/
hooks: [docs/tools/hooks.py]

theme:
  name: readthedocs
  highlightjs: false # It would need a network; Pygments highlights the code instead.
  navigation_depth: 3
extra_css: [style.css]

markdown_extensions:
  - codehilite: {guess_lang: false, noclasses: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The hook supplies index.md, changelog.md and reference/.
nav:
  - Overview: index.md
  - tutorial.md
  - Guides: [aperture.md, tracking.md, monitors.md, samples.md, networks.md]
  - Background: [methods.md, benchmarks.md]
  - Reference: [inputs.md, runs.md, reference/keys.md, reference/commands.md, reference/python.md]
  - Project: [architecture.md, changelog.md]
