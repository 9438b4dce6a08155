from accelerate.state import PartialState as PartialState
