"""The search for a candidate that is known as a graph of values: ONNX, an export, a Flax module, a quantised copy.

Such a candidate cannot be replayed site by site, and its names may be gone. So the reference is *steered*: at each
*point*, which is a tensor at the boundary of one of its calls, it is fed the candidate's own value. What differs at the
next point is then the fault of the code between the two, and of nothing before.

    Graph, Graph -> search -> State -> blame -> Fault -> diagnosis -> Discrepancy -> Finding

`run.py` has the stages in order. docs/method.md explains the method.
"""
