"""Standard errors, tests and intervals for least squares.

A robust covariance is the sandwich `bread @ meat @ bread.T`. The meat matrix sums outer products
of the rows' scores, `weight · residual · [1, x - means]`, and the bread matrix maps a score to a
change in the parameters. Both are in scaled units: see `fastlin.linalg.scale`.
"""
