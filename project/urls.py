from django.contrib import admin
from django.contrib.staticfiles.views import serve
from django.urls import include, path

from project import views

urlpatterns = [
    path("", views.storefront, name="storefront"),
    path("orders/<int:pk>/", views.order_page, name="order"),
    path("orders/<int:pk>/progress/", views.order_progress, name="order-progress"),
    path("orders/<int:pk>/confirm/", views.confirm_payment, name="order-confirm"),
    path("orders/<int:pk>/support/", include("project.support.views")),
    path("admin/", admin.site.urls),
    # So that the demo runs with DEBUG off. In production your web server has this job.
    path("static/<path:path>", serve, {"insecure": True}),
]
