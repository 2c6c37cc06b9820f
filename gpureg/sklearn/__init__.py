"""Estimators that stand in for scikit-learn's. `result_` is the gpureg result.

A parameter that scikit-learn's class of the same name has means the same here. Those that only
steer its solvers are accepted, and have no effect. Arrays of other libraries, such as CuPy's, stay
on their device.
"""

from gpureg.sklearn.lasso import ElasticNet, Lasso
from gpureg.sklearn.lasso_cv import ElasticNetCV, LassoCV
from gpureg.sklearn.least_squares import LinearRegression
from gpureg.sklearn.logistic import LogisticRegression
from gpureg.sklearn.logistic_cv import LogisticRegressionCV
from gpureg.sklearn.poisson import PoissonRegressor
from gpureg.sklearn.reduction import PCR, SubsetSelector
from gpureg.sklearn.ridge import Ridge, RidgeCV

__all__ = [
    "PCR",
    "ElasticNet",
    "ElasticNetCV",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LogisticRegression",
    "LogisticRegressionCV",
    "PoissonRegressor",
    "Ridge",
    "RidgeCV",
    "SubsetSelector",
]
