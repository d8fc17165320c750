"""Solvers, which turn a `DesignMatrix` into coefficients.

`unpenalised`, `ridge`, `elastic_net` and `leave_one_out` state the objectives. `dispatch` selects
the method, and each method is a subpackage. W is the diagonal matrix of the weights w, and

    neg_gradient = XᵀW(y - X @ coef) / Σw,  the negative gradient of MSE / 2
"""
