name: Set up loaderbench
description: Install it, and choose the clone in ./library, or else the bundled library.
inputs:
  python-version:
    description: The Python in which everything runs.
    default: "3.12"
  choose:
    description: If it is empty, no library is chosen, as for a project with a suite of its own.
    default: "yes"
  cache:
    description: A name for this job's cache of recordings. Without one nothing is restored.
    default: ""
  declared:
    description: Unless it is empty, the packages that the library declares are added to the pins.
    default: ""
  packages:
    description: More packages, as NAME or NAME==VERSION with spaces between them.
    default: ""
# The workflow saves the caches itself: this action could do so only if the whole job passed.
outputs:
  packages:
    description: The key under which to save the packages. It is empty if they were restored.
    value: ${{ steps.packages.outputs.cache-hit != 'true' && steps.packages.outputs.cache-primary-key || '' }}
  recordings:
    description: The same for the recordings.
    value: ${{ steps.recordings.outputs.cache-hit != 'true' && steps.recordings.outputs.cache-primary-key || '' }}
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
    - name: Install
      shell: bash
      run: python -m pip install --quiet --editable '.[suite]'
    # The CUDA builds would fill most of the disk. The pins, which name the series, stay the same.
    - name: Prefer torch's CPU builds
      shell: bash
      run: echo "PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu" >>"$GITHUB_ENV"
    - name: Choose the library
      if: inputs.choose
      shell: bash
      run: if [ -d library ]; then loaderbench use library; else loaderbench use --bundled; fi
    # Before their key is made, since a cache that is saved is never replaced.
    - name: Add packages
      if: inputs.choose && (inputs.declared || inputs.packages)
      shell: bash
      env:
        DECLARED: ${{ inputs.declared }}
        PACKAGES: ${{ inputs.packages }}
      run: |
        set -f
        added=(${DECLARED:+--with-declared})
        for package in $PACKAGES; do added+=(--with="$package"); done
        loaderbench use "${added[@]}"
    - name: Restore the packages
      id: packages
      if: inputs.cache
      uses: actions/cache/restore@v5
      with:
        path: ~/.cache/loaderbench/packages
        key: >-
          cpu-packages-${{ runner.arch }}-${{ steps.python.outputs.python-version }}-${{
          hashFiles('loaderbench/project/packages.py', 'loaderbench.local.json') }}
    - name: Restore the recordings
      id: recordings
      if: inputs.cache
      uses: actions/cache/restore@v5
      with:
        path: ~/.cache/loaderbench/data
        key: data-${{ inputs.cache }}-${{ hashFiles('harness/synthetic/*.py', 'harness/workloads/*.py') }}
