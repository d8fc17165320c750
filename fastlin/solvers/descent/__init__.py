"""Gradient descent on the ridge objective, at a fixed learning rate or self-tuning.

    minimise  L(β, b) = Σ w (xᵀβ + b − y)² / Σw + decay · ‖β‖²,  where  decay = α / Σw

A *model* is the vector `m = [β -1 b]`, so its product with a row `z = [x y 1]` is the residual. A
*state*, `[model velocity]`, is an array of two rows: the model, and the last step, for momentum.
"""
