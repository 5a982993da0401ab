"""One piece of work, trained by samestep, a plain loop, Lightning and Accelerate. Each has `train(work, ...)`."""
