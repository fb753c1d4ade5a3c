"""Learning from requests that another server has answered."""
