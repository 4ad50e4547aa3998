# `make docs` builds the site. The hook gathers the pages and writes the API reference.
site_name: paddle_ops
site_dir: build/site
use_directory_urls: false
hooks: [tools/docs_site.py]
plugins: [search]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub gives headings, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

# With --strict, each of these fails the build.
validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn
