import json

import pytest

from loaderbench.errors import UserError
from loaderbench.target import users_code


def test_an_error_is_placed_in_the_users_code_and_not_in_what_that_calls():
    message = r"the loader failed at .*test_target.py:\d+: JSONDecode"
    with pytest.raises(UserError, match=message), users_code("the loader"):
        json.loads("{")
