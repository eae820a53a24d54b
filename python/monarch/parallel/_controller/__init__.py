"""This package runs in the controller, and has a trainer's handle, its actor and their drivers.

A call such as `Trainer.step` goes to the `TrainerActor`, whose `Driver` turns it into a `Command`
for the `TrainerWorker` of every rank.
"""
