import json
import os

SECRET_KEY = "tests"
TENANT_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]
INSTALLED_APPS = SHARED_APPS = [
    "django_tenants",
    "dbos_django",
    "tests.contrib.tenant_site",
    *TENANT_APPS,
]
DATABASES = {
    "default": json.loads(os.environ["TENANT_DATABASE"])
    | {"ENGINE": "django_tenants.postgresql_backend"}
}
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TENANT_MODEL = "tenant_site.Tenant"
TENANT_DOMAIN_MODEL = "tenant_site.Domain"
TENANT_LIMIT_SET_CALLS = bool(os.environ.get("TENANT_LIMIT_SET_CALLS"))
DBOS = {"CONTEXT": ["dbos_django.contrib.tenants.Schema"]}
