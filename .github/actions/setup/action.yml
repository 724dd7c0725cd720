name: Set up loaderbench
description: Install it, and choose the clone in ./library, or else the bundled library.
inputs:
  cache:
    description: A name for this job's cache of recordings. Without one nothing is cached.
    default: ""
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
    - name: Install
      shell: bash
      run: python -m pip install --quiet --editable '.[suite]'
    - name: Choose the library
      shell: bash
      run: if [ -d library ]; then loaderbench use library; else loaderbench use --bundled; fi
    - name: Cache the environment
      if: inputs.cache
      uses: actions/cache@v4
      with:
        path: ~/.cache/loaderbench/packages
        key: >-
          packages-${{ runner.arch }}-${{ steps.python.outputs.python-version }}-${{
          hashFiles('loaderbench/project/__init__.py', 'loaderbench.local.json') }}
    - name: Cache the recordings
      if: inputs.cache
      uses: actions/cache@v4
      with:
        path: ~/.cache/loaderbench/data
        key: data-${{ inputs.cache }}-${{ hashFiles('harness/synthetic/*.py', 'harness/workloads/*.py') }}
