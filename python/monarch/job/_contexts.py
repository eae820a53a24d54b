"""This module gives two names of `contexts` to the commands that have yet to import that."""

from monarch.job.contexts import active as active
from monarch.job.contexts import import_job as import_job
from monarch.job.contexts import state_file as state_file
