from django import forms

from project.models import Order


class OrderForm(forms.ModelForm):
    quantity = forms.IntegerField(min_value=1, max_value=10, initial=1)

    class Meta:
        model = Order
        fields = ["product", "quantity", "email", "card"]
        labels = {"card": "Pay with"}


class ProgressForm(forms.Form):
    offset = forms.IntegerField(min_value=0, max_value=2**31 - 1, required=False)
