"""skl2onnx's shape calculator and converter for numeric models."""

from typing import Any

import numpy as np
from onnx import TensorProto

from fastlin.export.description import Description

# skl2onnx is imported only inside functions, since importing it calls `register_converter`.


def register_converter(model_type: type) -> None:
    """Make skl2onnx convert a subclass of `Exportable`."""
    from skl2onnx import update_registered_converter

    update_registered_converter(model_type, "FastlinModel", _set_output_type, _add_nodes)


def _set_output_type(operator: Any) -> None:
    """Declare a column for each target: float64 if an input is, and otherwise float32."""
    from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType

    model: Description = operator.raw_operator._get_description()
    if categorical := [column.name for column in model.columns if not column.coef]:
        raise ValueError(
            f"ONNX conversion takes numeric columns only, but {categorical} are categorical. Put "
            "a OneHotEncoder before the model in a pipeline, or use to_json or to_sql."
        )
    names, labels = [variable.raw_name for variable in operator.inputs], model.column_labels or ()
    if names != [*labels] and {*names} == {*labels}:  # A frame has an input for each column.
        raise ValueError(f"The inputs are {names}, but must be {[*labels]}, in that order.")
    widths = [(variable.type.shape or [None])[-1] for variable in operator.inputs]
    if None not in widths and sum(widths) != model.n_columns:
        raise ValueError(f"The input has {sum(widths)} columns, but the fit had {model.n_columns}.")
    # For integer input, the converters of meta-estimators expect float32.
    is_float64 = any(isinstance(variable.type, DoubleTensorType) for variable in operator.inputs)
    shape = [operator.inputs[0].get_first_dimension(), len(model.intercept)]
    operator.outputs[0].set_type((DoubleTensorType if is_float64 else FloatTensorType)(shape))


def _add_nodes(scope: Any, operator: Any, container: Any) -> None:
    """Add the prediction to the graph. It is in float64, since large offsets cancel in the sum."""
    from skl2onnx.common.data_types import FloatTensorType

    model: Description = operator.raw_operator._get_description()

    def add_node(op_type: str, *inputs: str, **attributes: Any) -> str:
        output = scope.get_unique_variable_name(op_type.lower())
        name = scope.get_unique_operator_name(op_type)
        container.add_node(op_type, [*inputs], output, name=name, **attributes)
        return output

    def add_constant(values: Any) -> str:
        name, array = scope.get_unique_variable_name("constant"), np.asarray(values, np.float64)
        container.add_initializer(name, TensorProto.DOUBLE, array.shape, array.ravel())
        return name

    coef, missing_effects = np.zeros((2, model.n_columns, len(model.intercept)))
    for column in model.columns:
        coef[column.index] = column.coef
        missing_effects[column.index] = model.missing_effects[column.name]
    inputs = [add_node("Cast", name, to=TensorProto.DOUBLE) for name in operator.input_full_names]
    X, total = add_node("Concat", *inputs, axis=1), add_constant(model.intercept)
    if model.missing == "impute":
        is_missing = add_node("IsNaN", X)
        indicators = add_node("Cast", is_missing, to=TensorProto.DOUBLE)
        total = add_node(
            "Add", add_node("MatMul", indicators, add_constant(missing_effects)), total
        )
        X = add_node("Where", is_missing, add_constant([0.0]), X)
    total = add_node("Add", add_node("MatMul", X, add_constant(coef)), total)
    [output] = operator.outputs
    dtype = TensorProto.FLOAT if isinstance(output.type, FloatTensorType) else TensorProto.DOUBLE
    name = scope.get_unique_operator_name("Cast")
    container.add_node("Cast", total, output.full_name, name=name, to=dtype)
