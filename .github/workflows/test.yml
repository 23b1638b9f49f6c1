# This workflow has not been run yet. It passes actionlint.
name: test
on: [push, pull_request]
permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: PYTHON=python VENV="$RUNNER_TEMP/lint" scripts/lint

  main:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-14, ubuntu-22.04, ubuntu-24.04]
        python: ["3.11", "3.12", "3.13", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Run the self-test on the machine as it comes
        run: |
          python -m venv "$RUNNER_TEMP/ctxbox"
          "$RUNNER_TEMP/ctxbox/bin/pip" install .
          "$RUNNER_TEMP/ctxbox/bin/ctxbox" doctor --full
      - name: Install bubblewrap
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y bubblewrap
      - name: Let bubblewrap create namespaces, as doctor advises
        if: matrix.os == 'ubuntu-24.04'
        run: |
          echo 'abi <abi/4.0>, profile bwrap /usr/bin/bwrap flags=(unconfined) { userns, }' | sudo tee /etc/apparmor.d/bwrap
          sudo apparmor_parser -r /etc/apparmor.d/bwrap
      - name: Test
        # The runners lack some languages, and with CI set each would be a failure.
        run: env -u CI PYTHON=python VENV="$RUNNER_TEMP/tests" scripts/test

  simulated:
    strategy:
      fail-fast: false
      matrix:
        system: [landlock=0, landlock=1, landlock=4, macos-processes]
    runs-on: ubuntu-22.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: sudo apt-get update && sudo apt-get install -y bubblewrap
      - run: env -u CI PYTHON=python VENV="$RUNNER_TEMP/tests" scripts/test
        env:
          CTXBOX_SIMULATE: ${{ matrix.system }}
