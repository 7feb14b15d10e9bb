"""The process that ``manage.py runworkflows`` runs: one small service for each duty."""
