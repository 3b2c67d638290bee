"""The rtol and atol that correct results stay within, on these inputs and on others."""
