# Builds the job's image and publishes it as ghcr.io/OWNER/htctune, so that a fork needs no Docker.
name: image

on:
  workflow_dispatch:
  push:
    branches: [main]
    paths: [Dockerfile, requirements.txt, requirements-extra.txt]

permissions:
  contents: read
  packages: write

# Two runs must not push the same tag.
concurrency: image

jobs:
  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Log in to GHCR
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: printenv TOKEN | docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
      - run: make build-container
      - uses: actions/upload-artifact@v4
        with:
          name: image.sub
          path: image.sub
      - name: Show image.sub on the run's page
        run: |
          {
            echo "Once this run has passed, paste this in your clone on the access point:"
            echo '```sh'
            echo "cat >image.sub <<'END'"
            cat image.sub
            echo END
            echo '```'
          } >>"$GITHUB_STEP_SUMMARY"
      # Fails while the package is private, and prints the steps that make it public.
      - run: make push-container
