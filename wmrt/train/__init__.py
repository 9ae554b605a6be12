"""Training world models (`train`) and their heads (`train_proposal`, `train_value`, `train_readout`)."""

from wmrt.train.loop import Result
from wmrt.train.proposal import fit_proposal, train_proposal, train_value
from wmrt.train.readout import fit_readout, train_readout
from wmrt.train.run import train

__all__ = ["Result", "fit_proposal", "fit_readout", "train", "train_proposal", "train_readout", "train_value"]
