"""The stages of an export.

`inputs.py` loads the data, and `quantization_search.py` then tries quantization modes in turn. For each
mode, `plan_search.py` selects a plan and `candidates.py` runs the remaining stages:

1. `context.py` converts the plan to a float graph. The plan comes from `graph/lowering`, which
   `conversion/prepare.py` runs when the inputs are loaded.
2. `reference_outputs.py` runs the Keras model on the data.
3. `baseline.py` verifies the float graph against those outputs, and calibrates it.
4. `quantize.py` quantizes it.
5. `candidates.py` has `artifact/builder.py` run the target's final passes, add the state and serialize the
   model. It then verifies those bytes.

`ExportContext` keeps the results of steps 1 to 3, so later modes repeat only steps 4 and 5. To measure the
RAM of a plan, `plan_search.py` runs step 1 and quantizes with placeholder ranges, without calibration.
"""
